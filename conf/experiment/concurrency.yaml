# @package _global_
experiment: concurrency

batch: 64
context: 128
max_new_tokens: 128
