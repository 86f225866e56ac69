name: Qwen/Qwen3.5-9B
shape:  # all else is transformers 5.27's default for the type
  base_model: Qwen/Qwen3.5-9B-Base
  model_type: qwen3_5
