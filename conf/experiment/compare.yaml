# @package _global_
defaults:
  - override /cache: all

experiment: compare

# Enough tokens that reading the cache, not launching the kernel, sets the time.
context: 8192
batch: 16
