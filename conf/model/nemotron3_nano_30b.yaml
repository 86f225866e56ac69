name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
shape:  # written down from the published model, and held to its parameter count; all else is transformers' default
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
