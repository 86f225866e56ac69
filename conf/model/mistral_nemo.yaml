name: mistralai/Mistral-Nemo-Instruct-2407
shape:  # from kevinstephano/thunder_model_blocks thunder_model_blocks/mistral/mistral_config.py
  base_model: mistralai/Mistral-Nemo-Base-2407
  model_type: mistral
  vocab_size: 131072
  hidden_size: 5120
  intermediate_size: 14336
  num_hidden_layers: 40
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: false
  sliding_window: null
