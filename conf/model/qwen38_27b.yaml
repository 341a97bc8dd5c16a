# The shape of Qwen3.8-27B, with random weights.
preset: qwen38_27b
