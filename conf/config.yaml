# The defaults of the `decodelab` command. docs/experiments.md describes every key.
defaults:
  - schema
  - _self_
  - model: smollm2_135m
  - cache: bf16
  - kernel: tuned
  - data: pydoc
  - experiment: compare # last, so that an experiment can change the defaults above

out: runs/default
seed: 0
route: auto

memory: null # the size of a card that everything must fit, such as 24GiB
max_tokens: null # the pool's size
chunk: null # prompt tokens per step: 2048 on a GPU, 512 on a CPU

model:
  source: null # a hub id or a folder, in place of the preset
  dtype: null # float32 on a CPU, bfloat16 on a GPU

cache:
  page_size: 64
  key: null # the format whose key codec to use instead
  value: null

# What the cache holds when speed is measured: `batch` sequences of `context` tokens, unless `lengths` is given.
context: 1024
batch: 1
lengths: null

attention:
  heads: null # null takes the model's
  kv_heads: null
  head_dim: null
  rows: 1
  window: null
  capture: null
  replay: null

prompt: The capital of France is
chat: false
max_new_tokens: 32
temperature: 0.0
top_k: null
top_p: null
