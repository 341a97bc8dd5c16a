# @package _global_
defaults:
  - override /model: tiny

experiment: train

batch: 8
data:
  window: 128
  windows: 32 # held out
