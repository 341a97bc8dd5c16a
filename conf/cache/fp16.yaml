# float16.
name: fp16
