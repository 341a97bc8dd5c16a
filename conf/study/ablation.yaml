about: Cache format x page size x draft length, for a dense, an MoE and a hybrid model.
parts:
  rounds:
    grid: >-
      experiment=speculation model=qwen3_8b,qwen3_30b_a3b,qwen38_27b cache=bf16,rot4 cache.page_size=16,64
      spec=ngram spec.draft_len=[3,7] speculation.workloads=filled speculation.breakdown=false context=32768
    small: model=tiny,tiny_moe,tiny_hybrid cache=rot4 cache.page_size=16 spec.draft_len=3 context=64
  quality:
    grid: experiment=perplexity model=smollm2_135m,granite_1b_a400m cache=bf16,rot4 data.windows=16 data.spread=true
    small: model=tiny cache=rot4 data.window=32 data.windows=2
