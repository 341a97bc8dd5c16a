about: Mixed lengths against equal ones, the cost of small pages, and the memory that pages reserve.
parts:
  mixed:
    grid: experiment=mixed model=llama31_8b cache=int8 max_new_tokens=256
    small: model=tiny context=128 max_new_tokens=4
  pages:
    grid: experiment=decode model=qwen3_8b cache.page_size=16,64,256 batch=16 context=8000
    small: model=tiny cache.page_size=16,64 batch=1 context=64
  reservation:
    grid: experiment=capacity model=llama31_8b memory=80GiB cache.page_size=16,64,256
    fixed: data.path=null
