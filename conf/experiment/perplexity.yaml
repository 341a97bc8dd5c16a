# @package _global_
experiment: perplexity
