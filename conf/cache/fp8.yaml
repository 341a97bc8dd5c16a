# 8-bit floats (e4m3).
name: fp8
