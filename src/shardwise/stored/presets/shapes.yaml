# Each preset's config.json, as far as it decides the architecture. `base_model` is the model that it was tuned from.
# `python -m docs.presets NAME` writes the record beside this file.

deepseek_v3:  # all else is transformers 5.27's default for the type
  base_model: deepseek-ai/DeepSeek-V3-Base
  model_type: deepseek_v3
  max_position_embeddings: 163840

gemma3_27b:  # written down from the published model, and held to its parameter count; all else is transformers' default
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

gemma4_31b:  # written down from the published model, and held to its parameter count; all else is transformers' default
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

glm4_5_air:  # written down from the published model, and held to its parameter count; all else is transformers' default
  base_model: zai-org/GLM-4.5-Air-Base
  model_type: glm4_moe
  head_dim: 128
  attention_bias: true

gpt_oss_120b:  # all else is transformers 5.27's default for the type
  model_type: gpt_oss

gpt_oss_20b:  # written down from the published model, and held to its parameter count; all else is transformers' default
  model_type: gpt_oss
  num_hidden_layers: 24
  num_local_experts: 32

llama2_13b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: meta-llama/Llama-2-13b-hf
  model_type: llama
  vocab_size: 32000
  hidden_size: 5120
  intermediate_size: 13824
  num_hidden_layers: 40
  num_attention_heads: 40
  num_key_value_heads: 40
  head_dim: 128
  tie_word_embeddings: false

llama2_70b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: meta-llama/Llama-2-70b-hf
  model_type: llama
  vocab_size: 32000
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: false

llama2_7b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: meta-llama/Llama-2-7b-hf
  model_type: llama
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  head_dim: 128
  tie_word_embeddings: false

llama3_1b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: meta-llama/Llama-3.2-1B
  model_type: llama
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 64
  tie_word_embeddings: true

llama3_3b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: meta-llama/Llama-3.2-3B
  model_type: llama
  vocab_size: 128256
  hidden_size: 3072
  intermediate_size: 8192
  num_hidden_layers: 28
  num_attention_heads: 24
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: true

llama3_405b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: meta-llama/Llama-3.1-405B
  model_type: llama
  vocab_size: 128256
  hidden_size: 16384
  intermediate_size: 53248
  num_hidden_layers: 126
  num_attention_heads: 128
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: false

llama3_70b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: meta-llama/Llama-3.1-70B
  model_type: llama
  vocab_size: 128256
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: false

llama3_8b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: meta-llama/Llama-3.1-8B
  model_type: llama
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: false

mistral_7b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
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

mistral_7b_v01:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: mistralai/Mistral-7B-v0.1
  model_type: mistral
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: false
  sliding_window: 4096

mistral_nemo:  # from kevinstephano/thunder_model_blocks thunder_model_blocks/mistral/mistral_config.py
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

mistral_small_3_1:  # all else is transformers 5.27's default for the type
  base_model: mistralai/Mistral-Small-3.1-24B-Base-2503
  model_type: mistral3
  tie_word_embeddings: false

mixtral_8x7b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: mistralai/Mixtral-8x7B-v0.1
  model_type: mixtral
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: false
  num_local_experts: 8
  num_experts_per_tok: 2

nemotron3_nano_30b:  # written down from the published model, and held to its parameter count; all else is transformers' default
  model_type: nemotron_h
  hidden_size: 2688
  hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
  num_key_value_heads: 2
  mamba_num_heads: 64
  mamba_head_dim: 64
  n_routed_experts: 128
  num_experts_per_tok: 6
  moe_intermediate_size: 1856
  moe_shared_expert_intermediate_size: 3712
  max_position_embeddings: 262144

qwen2_5_7b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: Qwen/Qwen2.5-7B
  model_type: qwen2
  vocab_size: 152064
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  head_dim: 128
  tie_word_embeddings: false

qwen3_4b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 2560
  intermediate_size: 9728
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: true

qwen3_5_35b_a3b:  # all else is transformers 5.27's default for the type
  base_model: Qwen/Qwen3.5-35B-A3B-Base
  model_type: qwen3_5_moe

qwen3_5_9b:  # all else is transformers 5.27's default for the type
  base_model: Qwen/Qwen3.5-9B-Base
  model_type: qwen3_5

qwen3_8b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: false

smollm2_135m:  # from its config.json
  base_model: HuggingFaceTB/SmolLM2-135M
  model_type: llama
  vocab_size: 49152
  hidden_size: 576
  intermediate_size: 1536
  num_hidden_layers: 30
  num_attention_heads: 9
  num_key_value_heads: 3
  head_dim: 64
  tie_word_embeddings: true

tinyllama_1b:  # from Lightning-AI/litgpt litgpt/config.py@26857050
  base_model: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T
  model_type: llama
  vocab_size: 32000
  hidden_size: 2048
  intermediate_size: 5632
  num_hidden_layers: 22
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 64
  tie_word_embeddings: false
