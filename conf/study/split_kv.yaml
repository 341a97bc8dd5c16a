about: The decode step over context and batch, with a sequence's keys split among the SMs and without.
parts:
  decode:
    grid: experiment=decode model=qwen3_4b context=128,800,8192 batch=1,8 kernel.split=true,false
    small: model=tiny context=64 batch=1
