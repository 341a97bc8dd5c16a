# @package _global_
experiment: prefill

context: 8192
