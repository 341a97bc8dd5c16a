# @package _global_
experiment: decode
