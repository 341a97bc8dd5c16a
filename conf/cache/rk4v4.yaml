# NInfer's rotated 4-bit keys with 4-bit values.
name: rk4v4
