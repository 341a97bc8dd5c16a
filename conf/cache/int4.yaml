# 4-bit integers, not rotated.
name: int4
