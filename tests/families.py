"""A tiny model of each of many types, with windows, caps, biases and buffers set so that a missed one shows."""

import copy

from tests.tiny import SHAPE, VOCAB

_ROUTED = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_GROUPED = _ROUTED | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
_LATENT |= {"num_key_value_heads": 4, "head_dim": 4}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
_DELTA_NET |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_SPREAD = 0.1
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2, "sliding_window": 6}
_GEMMA4 |= {"global_head_dim": 16, "num_kv_shared_layers": 2, "final_logit_softcapping": 1.5}
_GEMMA4 |= {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8}
_GEMMA4 |= {"initializer_range": 0.05, "rms_norm_eps": 0.01}  # or its unscaled attention magnifies rounding
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
_TIED = {"tie_word_embeddings": True}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)

# By model type: what differs from the tiny Llama. A wrapper has `text`, and its other settings are its own.
FAMILIES = {
    "apertus": {},
    "bloom": {"head_dim": None},
    "cohere2": _WINDOWS | {"logit_scale": 0.3},
    "deepseek_v3": _GROUPED | _LATENT,
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5, "embedding_multiplier": 2.0},
    "gemma2": _WINDOWS | _TIED | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 1.5},
    "gemma3": {"text": _WINDOWS | _TIED, "vision_config": _TOWER | {"image_size": 28, "patch_size": 14}},
    "gemma3_text": _WINDOWS | _TIED,
    "gemma4": {"text": _GEMMA4 | _TIED, "vision_config": _TOWER | {"head_dim": 8, "num_key_value_heads": 2}},
    "glm4": {},
    "glm4_moe": _GROUPED | {"use_qk_norm": True, "attention_bias": True},
    "gpt2": _TIED | _NO_DROPOUT,
    "gpt_neox": {},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 4.0, "residual_multiplier": 0.5},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
    "laguna": _ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "llama4_text": {"attention_chunk_size": 7, "floor_scale": 5, "no_rope_layers": [1, 0], "num_local_experts": 4}
    | {"intermediate_size_mlp": 32},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 16},
    "minicpm3": _LATENT | {"dim_model_base": 8},
    "mistral3": {
        "text": {"model_type": "ministral3"},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8},
    },
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": 4, "mamba_num_heads": 8}
    | {"mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16}
    | {"moe_shared_expert_intermediate_size": 16},
    "olmo3": _WINDOWS,
    "phi": {},
    "phi3": {"sliding_window": 6, "original_max_position_embeddings": 13, "rope_parameters": _LONG_ROPE},
    "qwen3_5": {
        "text": _DELTA_NET,
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "num_heads": 2,
            "intermediate_size": 16,
            "out_hidden_size": 32,
        },
    },
    "qwen3_5_moe_text": _DELTA_NET | _ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 8},
    "qwen3_moe": _ROUTED | {"num_experts": 8, "norm_topk_prob": True},
    "smollm3": {"no_rope_layers": [1, 0]},
}


def save_family(folder, model_type, spread=_SPREAD, **changes):
    """`spread` is that of the random weights. The config does not tell it, so one admission serves for any."""
    import torch
    from transformers import AutoConfig

    from shardwise.model.stock import stock_class

    own = copy.deepcopy(FAMILIES[model_type])
    text = SHAPE | {"pad_token_id": 0, "initializer_range": spread} | changes | own.pop("text", own)
    text = {key: value for key, value in text.items() if value is not None}
    tie = {"tie_word_embeddings": text["tie_word_embeddings"]}
    config = AutoConfig.for_model(model_type, **own | tie | {"text_config": text} if "vision_config" in own else text)
    torch.manual_seed(0)
    model = randomised(stock_class(config)(config))
    if text["initializer_range"] == spread:
        config.get_text_config().initializer_range = _SPREAD
    model.save_pretrained(folder)
    if "vision_config" in own:  # as in published files; the weights stay in fp32
        config.text_config.dtype, config.architectures = "bfloat16", [stock_class(config).__name__]
        config.save_pretrained(folder)
    return folder


def randomised(model):
    """Norms, biases, routers and buffers start as constants, which would hide one that is left out."""
    import torch

    for tensor in {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}.values():
        if tensor.is_floating_point() and (tensor.ndim < 2 or not tensor.std()):
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model
