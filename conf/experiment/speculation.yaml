# @package _global_
defaults:
  - override /spec: ngram

experiment: speculation

prompt: null # one prompt of your own, in place of the built-in ones
chat: true # where the model has a chat template
max_new_tokens: 128
