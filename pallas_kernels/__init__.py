"""Arrays in, arrays out: cache formats and the kernels that read them."""
