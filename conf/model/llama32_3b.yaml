# The shape of Llama-3.2-3B, with random weights.
preset: llama32_3b
