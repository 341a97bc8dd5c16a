# @package _global_
defaults:
  - override /model: tiny

experiment: train

batch: 8
max_new_tokens: 128 # of each continuation that a drafter learns from
data:
  window: 128
  windows: 32 # held out
