# Two layers with random weights, for trying a command in seconds.
preset: tiny
