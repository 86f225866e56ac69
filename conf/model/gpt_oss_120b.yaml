name: openai/gpt-oss-120b
shape:  # all else is transformers 5.27's default for the type
  model_type: gpt_oss
