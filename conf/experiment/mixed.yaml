# @package _global_
experiment: mixed

context: 65536
max_new_tokens: 935
