# The shape of Qwen3-30B-A3B, with random weights.
preset: qwen3_30b_a3b
