about: A 4-bit cache against a 16-bit one at 131,072 tokens, in speed, capacity and quality. SpinCache's workloads.
parts:
  decode:
    grid: experiment=decode model=llama31_8b cache=fp16,rot4 context=131072
    small: model=tiny cache=rot4 context=64
  capacity:
    grid: experiment=capacity model=llama31_8b cache=fp16,fp8,rot4 memory=80GiB context=131072
    fixed: data.path=null
  quality:
    grid: experiment=perplexity cache=fp16,rot4 data.window=2048 data.windows=16 data.spread=true
    small: model=tiny cache=rot4 data.window=32 data.windows=2
