# Two layers of 16 experts with random weights, for trying a command in seconds.
preset: tiny_moe
