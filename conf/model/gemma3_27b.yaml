name: google/gemma-3-27b-it
shape:  # written down from the published model, and held to its parameter count; all else is transformers' default
  base_model: google/gemma-3-27b-pt
  model_type: gemma3
  text_config:
    hidden_size: 5376
    intermediate_size: 21504
    num_hidden_layers: 62
    num_attention_heads: 32
    num_key_value_heads: 16
    head_dim: 128
    sliding_window: 1024
