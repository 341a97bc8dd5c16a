# The shape of Qwen3.6-35B-A3B, with random weights.
preset: qwen36_35b_a3b
