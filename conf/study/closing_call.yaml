about: A hybrid's time to the first token, with the prompt's last token in its last chunk and in a step of its own.
parts:
  first_token:
    grid: experiment=prefill model=qwen38_27b lengths=[4096] closing_call=true,false
    small: model=tiny_hybrid lengths=[32]
