"""The models and settings that planner_trace.py traces, in groups."""

from shardwise.spec.tables import ZERO_BUCKET, ZERO_SMALL_PARAMETER, ZERO_SUB_GROUP

SMALL = {"model_type": "llama", "vocab_size": 2000, "hidden_size": 128, "intermediate_size": 448, "head_dim": 16}
SMALL |= {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2}
LATENT = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT |= {
    "head_dim": 8,
    "num_key_value_heads": 8,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 2,
    "topk_group": 1,
}
DELTA_NET = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SHAPES = {
    "small": SMALL,
    "tied": SMALL | {"tie_word_embeddings": True},
    "deep": SMALL | {"num_hidden_layers": 12},
    "8B to scale": SMALL | {"num_hidden_layers": 8, "vocab_size": 128256 // 32},
    "few words": SMALL | {"vocab_size": 200},
    "qwen3": SMALL | {"model_type": "qwen3"},
    "mixtral": SMALL | {"model_type": "mixtral", "num_local_experts": 4},
    "shared prompt": SMALL,
    "gemma3": SMALL | {"model_type": "gemma3_text", "sliding_window": 64, "tie_word_embeddings": True},
    "phi3": SMALL | {"model_type": "phi3", "pad_token_id": 0},
    "qwen3_moe": SMALL
    | {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 64, "num_experts_per_tok": 4},
    "gpt_oss": SMALL
    | {"model_type": "gpt_oss", "num_local_experts": 8, "intermediate_size": 128, "sliding_window": 64},
    "deepseek_v3": SMALL
    | {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "moe_intermediate_size": 64}
    | LATENT,
    "qwen3_5": SMALL | {"model_type": "qwen3_5_text", "num_hidden_layers": 8} | DELTA_NET,
    "lfm2": SMALL | {"model_type": "lfm2", "full_attn_idxs": [2], "block_auto_adjust_ff_dim": False},
}

FULL, SELECTIVE = "compute.gradient_checkpointing=full", "compute.gradient_checkpointing=selective"
PIPELINE = "strategy=fsdp_shard_grad_op parallel.pipeline=2 train.batch_size=8"
COMPILED = "compute.compile=true strategy=ddp cluster.devices=1 compute.micro_tokens=2048 train.batch_size=16"
OFFLOAD, TILES = f"{FULL} compute.offload_activations=true", f"{FULL} compute.mlp_tiles=8"
ONE_GPU = "strategy=ddp cluster.devices=1 train.batch_size=1"
# ZeRO-3 needs real tensors. This model has a 32nd of Llama 3.1 8B's widths, and so a 1,024th of its default sizes.
TO_SCALE = "strategy=zero3 " + " ".join(
    f"strategy.deepspeed.{name}={elements // 1024}"
    for name, elements in (
        ("reduce_bucket_size", ZERO_BUCKET),
        ("prefetch_bucket_size", ZERO_BUCKET),
        ("sub_group_size", ZERO_SUB_GROUP),
        ("param_persistence_threshold", 2 * ZERO_SMALL_PARAMETER),  # a norm is only 32 times smaller
    )
)
# As published runs have it, but for their dropout, whose mask is larger on a CPU than on a GPU.
LARGE_LORA = f"method=lora method.targets=q_proj,k_proj,v_proj,o_proj data.max_length=4096 {FULL}"
DEFAULTS = "strategy=fsdp_full_shard cluster.devices=4 compute.precision=bf16 compute.gradient_checkpointing=none"


def length(tokens):
    return f"data.max_length={tokens} compute.micro_tokens={tokens}"


CASES = {
    "small": [
        ("small", "strategy=ddp"),
        ("small", f"strategy=ddp {SELECTIVE} compute.precision=fp32"),
        ("small", f"strategy=ddp cluster.devices=1 train.batch_size=1 {FULL}"),
        ("tied", f"strategy=ddp {FULL} {length(32)}"),
        ("small", f"strategy=ddp {FULL} compute.precision=pure_bf16 compute.fused_optimizer=false"),
        ("small", "strategy=ddp method=lora"),
        ("small", f"strategy=ddp method=qlora {FULL}"),
        ("small", "train.batch_size=4"),
        ("small", f"compute.fused_loss=false {FULL}"),
        ("small", f"{FULL} {length(1536)} train.batch_size=4"),
        ("few words", SELECTIVE),
        ("few words", f"strategy=fsdp_shard_grad_op {FULL} {length(32)}"),
        ("few words", f"strategy=fsdp_no_shard {FULL} {length(32)}"),
        ("few words", f"strategy=fsdp_hybrid_shard parallel.shard_group=2 {FULL}"),
        ("few words", f"method=lora {SELECTIVE}"),
        ("few words", "parallel.tensor=2"),
        ("few words", "parallel.tensor=2 cluster.devices=2"),
        ("small", f"parallel.tensor=2 parallel.pipeline=2 {FULL} {length(32)}"),
        ("few words", "parallel.context=2"),
        ("few words", "parallel.pipeline=2 parallel.schedule=1f1b"),
        ("few words", f"parallel.pipeline=2 parallel.schedule=gpipe {FULL}"),
        ("few words", f"parallel.tensor=2 {SELECTIVE}"),
        ("few words", f"{PIPELINE} parallel.schedule=1f1b {FULL} {length(32)}"),
        ("few words", f"{PIPELINE} parallel.schedule=interleaved compute.precision=fp32"),
        ("few words", f"{PIPELINE} parallel.schedule=interleaved parallel.tensor=2 cluster.devices=8 {SELECTIVE}"),
        ("few words", f"parallel.pipeline=2 parallel.schedule=interleaved {FULL}"),
        ("qwen3", ""),
        ("mixtral", ""),
        ("mixtral", "parallel.tensor=2"),
        ("mixtral", f"{FULL} {length(32)}"),
        ("shared prompt", "strategy=ddp cluster.devices=1 compute.precision=fp32 train.steps=1 train.shuffle=false"),
    ],
    "families": [
        (model, settings)
        for model in ("gemma3", "phi3", "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5", "lfm2")
        for settings in ("", FULL, "strategy=ddp method=lora compute.precision=fp32")
    ]
    + [("qwen3_moe", "method=lora method.targets=all,experts"), ("phi3", "parallel.tensor=2")],
    "large": [
        ("llama3_8b", f"cluster.devices=8 train.batch_size=16 {length(4096)}"),
        ("llama3_8b", f"cluster.devices=8 {FULL} {length(4096)}"),
        ("llama3_8b", f"cluster.devices=8 {FULL} {length(32768)}"),
        ("llama3_8b", f"cluster.devices=8 strategy=fsdp_shard_grad_op {SELECTIVE} {length(8192)}"),
        ("llama3_8b", f"cluster.devices=1 train.batch_size=2 strategy=ddp method=lora {FULL} {length(2048)}"),
        ("llama3_8b", f"cluster.devices=4 train.batch_size=64 compute.micro_tokens=65536 {LARGE_LORA}"),
        ("llama3_70b", f"cluster.devices=64 train.batch_size=128 {FULL} {length(4096)}"),
        ("llama3_70b", f"cluster.devices=64 train.batch_size=64 {SELECTIVE} {length(2048)}"),
        ("llama3_70b", f"cluster.devices=8 method=lora {FULL} {length(8192)}"),
        ("llama3_70b", f"cluster.devices=64 train.batch_size=16 parallel.tensor=8 {FULL} {length(8192)}"),
    ],
    "long": [
        ("llama3_8b", f"{ONE_GPU} method=lora {length(131072)} {savers}")
        for savers in (FULL, OFFLOAD, TILES, f"{OFFLOAD} {TILES}")
    ],
    "long-layouts": [
        ("llama3_8b", f"cluster.devices=8 train.batch_size=8 {length(32768)} {OFFLOAD} {TILES}"),
        ("llama3_8b", f"cluster.devices=4 train.batch_size=1 parallel.tensor=4 {length(32768)} {OFFLOAD} {TILES}"),
        ("gemma3", f"{OFFLOAD} {TILES} {length(1024)}"),
        ("few words", f"{OFFLOAD} {length(1024)}"),
        ("few words", f"{OFFLOAD} {TILES} {length(1024)}"),
        ("few words", f"{OFFLOAD} {TILES} {length(1024)} strategy=ddp"),
        ("few words", f"{OFFLOAD} {TILES} {length(1024)} strategy=ddp method=qlora"),
        ("few words", f"{OFFLOAD} {TILES} {length(1024)} parallel.context=2"),
        ("deep", f"{OFFLOAD} {length(1024)} parallel.pipeline=2 parallel.schedule=gpipe"),
        ("mixtral", f"{OFFLOAD} {TILES} {length(1024)}"),
        ("few words", f"{COMPILED} {OFFLOAD} method=lora"),
        ("few words", f"{OFFLOAD} {TILES} {length(1024)} strategy=zero2"),
    ],
    "compiled": [
        ("few words", f"{COMPILED} {mode} {method}")
        for method in ("method=lora", "compute.precision=pure_bf16", "compute.precision=bf16")
        for mode in ("", SELECTIVE, FULL)
    ],
    # Last, and ZeRO-3 last of all: it replaces torch's linear function for the rest of the process.
    "deepspeed": [
        ("small", f"strategy=zero0 {FULL} {length(32)}"),
        ("small", "strategy=zero1"),
        ("small", f"strategy=zero1 {FULL} {length(32)}"),
        ("small", "strategy=zero2"),
        ("tied", f"strategy=zero2 {FULL} {length(32)}"),
        ("small", f"strategy=zero2 {FULL} {length(32)} compute.precision=fp32"),
        ("small", f"strategy=zero2 offload=cpu_optimizer {FULL}"),
        ("small", f"strategy=zero2 method=lora {FULL}"),
        ("small", "strategy=zero3"),
        ("few words", f"strategy=zero3 {FULL} {length(32)}"),
        ("small", f"strategy=zero3 offload=cpu {FULL}"),
        ("small", f"strategy=zero3 method=lora {FULL}"),
        ("8B to scale", f"{TO_SCALE} cluster.devices=8 {FULL} {length(512)}"),
        ("8B to scale", f"{TO_SCALE} cluster.devices=8 {FULL} {length(128)} method=lora method.rank=1"),
    ],
    "options": [
        ("deep", f"strategy={strategy} strategy.{option} {FULL} {length(32)} train.batch_size=8")
        for strategy, option in (
            ("fsdp_full_shard", "fsdp.reshard_after_forward=false"),
            ("fsdp_full_shard", "fsdp.reshard_after_backward=false"),
            ("fsdp_full_shard", "fsdp.modules_to_forward_prefetch=8"),
            ("fsdp_full_shard", "fsdp.modules_to_backward_prefetch=8"),
            ("zero2", "deepspeed.reduce_bucket_size=2e6"),
            ("zero2", "deepspeed.reduce_bucket_size=2e6 strategy.deepspeed.overlap_comm=true"),
            ("zero3", "deepspeed.reduce_bucket_size=1e6"),
            ("zero3", "deepspeed.reduce_bucket_size=1e8"),
            ("zero3", "deepspeed.max_live_parameters=2e6"),
            ("zero3", "deepspeed.max_live_parameters=1e9 strategy.deepspeed.prefetch_bucket_size=1e6"),
            ("zero3", "deepspeed.max_reuse_distance=1e9"),
            ("zero3", "deepspeed.param_persistence_threshold=1e6"),
            ("zero3", "deepspeed.sub_group_size=1e4"),
        )
    ],
}
