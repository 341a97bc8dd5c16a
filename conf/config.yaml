# The defaults of the `decodelab` command. docs/experiments.md describes every key.
defaults:
  - schema
  - _self_
  - model: smollm2_135m
  - weights: none
  - cache: bf16
  - kernel: tuned
  - spec: none
  - data: pydoc
  - experiment: compare # last, so that an experiment can change the defaults above

args: {} # for an experiment of your own
out: runs/default
sweep: # for -m
  isolate: true # false runs the jobs in the calling process
  timeout: null # seconds for each job
trace: false # true saves a profiler trace of a step of experiment=decode
seed: 0
route: auto
profile: auto # calibrated routes and tiles: the card's own, none, or a file

memory: null # the size of a card that everything must fit, such as 24GiB
max_tokens: null # the pool's size
max_requests: null # the most that run at once; a hybrid model has a GDN state for each
chunk: null # prompt tokens per step: 2048 on a GPU, 512 on a CPU
closing_call: true # false decodes a prompt's last token in a step of its own
steps_per_dispatch: 1 # decode steps that the device runs in a row, without the host

model:
  source: null # a hub id or a folder, in place of the preset
  dtype: null # float32 on a CPU, bfloat16 on a GPU
  state_dtype: float32 # of GDN states; or float16

weights:
  folder: null # where experiment=quantize saves: OUT/WEIGHTS

cache:
  page_size: 64
  key: null # the format whose key codec to use instead
  value: null
  sink: null # the first tokens to keep in 16 bits; null is the format's own, which is 0 for most
  recent: null # and the most recent
  layers: null # other codecs for some layers: {0:int8,1-3:int8+rot4,-1:bf16}
  calibrated: null # true smooths any quantized format by the model's statistics, as rot4_cal is
  calibration:
    text: null # a file to gather them on; null is the docstrings of Python's standard library
    file: null # where they are saved; null is the user's data folder
    tokens: null # 4096
    positions: null # the longest sequence served; null is the workload's, or else the model's limit
    diagonal: null # true smooths only keys, channel by channel
  _target_: null # module.Class, a codec of your own
  args: {} # its arguments

spec:
  source: null # the drafter's checkpoint: a hub id or a folder
  draft_len: null # 1 to 15, auto, or for experiment=speculation a list; null is the drafter's own
  _target_: null # module.Class, a drafter of your own
  args: {} # its arguments

# What the cache holds when speed is measured: `batch` sequences of `context` tokens, unless `lengths` is given.
context: 1024
batch: 1
lengths: null

needles:
  depths: [33, 66, 90] # in percent of a document
  grid: false # true gives each depth a document of its own
  trials: 1 # documents for each row

sensitivity:
  codecs: null # the formats whose codecs are tried, beside the cache's own
  exact: null # true runs the rest of the model after each trial; null does so for a mixture of experts

search:
  budget: null # bytes per token over all layers; null is the cache's own

attention:
  heads: null # null takes the model's
  kv_heads: null
  head_dim: null
  rows: 1
  window: null
  capture: null
  replay: null

matmul: # for experiment=matmul
  inputs: null # null takes the model's feed-forward
  outputs: null
  tiles: null # these five cut a packed product; null chooses by the shape
  splits: null
  teams: null
  depth: null
  ahead: null

prompt: The capital of France is
chat: false
max_new_tokens: 32
temperature: 0.0
top_k: null
top_p: null

prompts: null # a .txt or .jsonl file with a prompt on each line, for experiment=speculation
speculation:
  workloads: null # any of chat, document and filled; null chooses by the model and the other keys
  runs: 1 # of each answer; the median counts
  breakdown: true # of a round into draft, verify and the rest, which compiles two more programs
  acceptance: null # by position, for projected_speedup

train:
  steps: 500
  learning_rate: 3.0e-3 # the peak
  save_every: 100
  prompts: 512 # that the target continues, for a drafter to learn from
  folder: null # OUT/model, or OUT/SPEC for a drafter

calibrate:
  operations: [attention, gdn, matmul]
  candidates: 10 # the most for each operation
