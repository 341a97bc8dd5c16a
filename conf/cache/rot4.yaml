# Rotated 4-bit keys and values with one scale per token.
name: rot4
