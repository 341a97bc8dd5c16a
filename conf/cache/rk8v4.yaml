# NInfer's rotated 8-bit keys with 4-bit values.
name: rk8v4
