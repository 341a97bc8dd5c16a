# The shape of Qwen3-8B, with random weights.
preset: qwen3_8b
