# Three Gated DeltaNet layers and one of attention with random weights, for trying a command in seconds.
preset: tiny_hybrid
