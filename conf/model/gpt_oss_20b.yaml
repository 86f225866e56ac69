name: openai/gpt-oss-20b
shape:  # written down from the published model, and held to its parameter count; all else is transformers' default
  model_type: gpt_oss
  num_hidden_layers: 24
  num_local_experts: 32
