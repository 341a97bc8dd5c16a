about: A 27B hybrid with 4-bit weights at depth, from its first token to its largest context. NInfer's workloads.
parts:
  decode:
    grid: experiment=decode model=qwen38_27b weights=q4 cache=rk4v4 context=32768,261120
    small: model=tiny context=64
  first_token:
    grid: experiment=prefill model=qwen38_27b weights=q4 cache=rk8v4 lengths=[32768]
    small: model=tiny weights=none lengths=[32]
  concurrency:
    grid: experiment=concurrency model=qwen38_27b weights=q4 cache=rk8v4 batch=8 max_new_tokens=512
    small: model=tiny weights=none batch=2 context=16 max_new_tokens=4
  capacity:
    grid: experiment=capacity model=qwen38_27b weights=q4 cache=rk8v4,rk4v4 memory=32GiB
    fixed: data.path=null
  needles:
    grid: experiment=needles cache=rk8v4,rk4v4,rk4v4_e8 context=2048 needles.trials=4
    small: model=tiny cache=rk8v4 context=640 needles.trials=1
