# 32-bit floats: no loss, for checking.
name: f32
