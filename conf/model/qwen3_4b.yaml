# The shape of Qwen3-4B, with random weights.
preset: qwen3_4b
