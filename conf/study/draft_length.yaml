about: What a round costs at each draft length on a 27B hybrid, and what n-gram drafts yield on a real model.
parts:
  rounds:
    grid: >-
      experiment=speculation model=qwen38_27b cache=rk8v4 spec=mtp,dflash2 spec.draft_len=[3,7]
      speculation.workloads=filled speculation.breakdown=false context=131072
    small: model=tiny spec=mtp spec.draft_len=2 context=64
  acceptance:
    grid: experiment=speculation spec=ngram spec.draft_len=1,3,7,15 speculation.workloads=chat
    small: model=tiny spec.draft_len=3 prompt=aaaa max_new_tokens=8
