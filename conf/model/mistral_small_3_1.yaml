name: mistralai/Mistral-Small-3.1-24B-Instruct-2503
shape:  # all else is transformers 5.27's default for the type
  base_model: mistralai/Mistral-Small-3.1-24B-Base-2503
  model_type: mistral3
  tie_word_embeddings: false
