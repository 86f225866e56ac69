name: zai-org/GLM-4.5-Air
shape:  # written down from the published model, and held to its parameter count; all else is transformers' default
  base_model: zai-org/GLM-4.5-Air-Base
  model_type: glm4_moe
  head_dim: 128
  attention_bias: true
