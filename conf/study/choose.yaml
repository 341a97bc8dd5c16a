about: Ranks the caches that hold `batch` sequences of `context` tokens within `memory` and `study.max_kl`.
parts:
  capacity:
    grid: experiment=capacity cache=all,rot4_cal context=8192
    small: model=tiny cache=bf16,int8,rot4 context=64
    fixed: data.path=null
  quality:
    grid: experiment=perplexity cache=all,rot4_cal context=8192 data.windows=4 data.spread=true
    small: model=tiny cache=bf16,int8,rot4 context=64 data.window=32 data.windows=2
    fixed: memory=null # The limit is for serving. Scoring also holds an unquantized cache.
  decode:
    grid: experiment=decode cache=all,rot4_cal context=8192
    small: model=tiny cache=bf16,int8,rot4 context=64
