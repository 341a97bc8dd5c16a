# Two layers of latent attention with random weights, for trying a command in seconds.
preset: tiny_mla
