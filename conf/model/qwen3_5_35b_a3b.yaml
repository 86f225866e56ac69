name: Qwen/Qwen3.5-35B-A3B
shape:  # all else is transformers 5.27's default for the type
  base_model: Qwen/Qwen3.5-35B-A3B-Base
  model_type: qwen3_5_moe
