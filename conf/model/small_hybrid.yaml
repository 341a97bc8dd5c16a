# Nine Gated DeltaNet layers and three of attention, with a token for each byte: a model to train on a GPU.
preset: small_hybrid
