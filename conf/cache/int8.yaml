# 8-bit integers.
name: int8
