name: google/gemma-4-31B-it
shape:  # written down from the published model, and held to its parameter count; all else is transformers' default
  base_model: google/gemma-4-31B
  model_type: gemma4
  text_config:
    hidden_size: 5376
    intermediate_size: 21504
    num_hidden_layers: 60
    num_attention_heads: 32
    num_key_value_heads: 16
    num_global_key_value_heads: 4
    attention_k_eq_v: true
    hidden_size_per_layer_input: 0
    sliding_window: 1024
    final_logit_softcapping: 30.0
