# The shape of Qwen3.5-0.8B, with random weights.
preset: qwen35_08b
