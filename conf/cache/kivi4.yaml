# KIVI at 4 bits, with the last 128 tokens in 16 bits, on the reference route only.
name: kivi4
