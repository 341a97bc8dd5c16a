# The shape of Qwen3-14B, with random weights.
preset: qwen3_14b
