# rot4, smoothed by statistics of the model, with the first 4 and the last 32 tokens in 16 bits.
name: rot4_cal
