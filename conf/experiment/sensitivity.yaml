# @package _global_
defaults:
  - override /cache: rot4

experiment: sensitivity
