name: deepseek-ai/DeepSeek-V3
shape:  # all else is transformers 5.27's default for the type
  base_model: deepseek-ai/DeepSeek-V3-Base
  model_type: deepseek_v3
  max_position_embeddings: 163840
