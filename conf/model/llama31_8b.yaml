# The shape of Llama-3.1-8B, with random weights.
preset: llama31_8b
