# @package _global_
experiment: capacity

context: 131072
