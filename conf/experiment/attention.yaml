# @package _global_
experiment: attention
