# bfloat16, the baseline.
name: bf16
