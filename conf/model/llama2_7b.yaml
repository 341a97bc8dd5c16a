# The shape of Llama-2-7B, with random weights.
preset: llama2_7b
