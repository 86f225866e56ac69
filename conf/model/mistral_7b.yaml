name: mistralai/Mistral-7B-Instruct-v0.3
shape:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: mistralai/Mistral-7B-v0.3
  model_type: mistral
  vocab_size: 32768
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: false
  sliding_window: null
