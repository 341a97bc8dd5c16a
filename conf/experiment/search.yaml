# @package _global_
defaults:
  - override /cache: rk8v4

experiment: search

sensitivity:
  codecs: [int8, rot4, turbo_mse2]
