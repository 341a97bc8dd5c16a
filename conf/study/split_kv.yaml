about: The decode step over context and batch, with a sequence's keys split among the SMs and without.
parts:
  decode:
    # One step of this model is shorter than the host's dispatch, which would hide the kernels.
    grid: experiment=decode model=qwen3_4b context=128,800,8192 batch=1,8 kernel.split=true,false steps_per_dispatch=8
    small: model=tiny context=64 batch=1
