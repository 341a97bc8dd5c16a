# @package _global_
defaults:
  - override /model: qwen36_35b_a3b

experiment: moe
