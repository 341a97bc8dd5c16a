# @package _global_
experiment: generate
