"""The options of DeepSpeed and FSDP that a user may not set, and why. A section stands for all that is in it."""

from dataclasses import dataclass
from typing import Literal

from shardwise.spec.options import DEEPSPEED, FSDP, ZERO


@dataclass(frozen=True)
class Verdict:
    """What an option of a library is here."""

    # `owned`: one of our keys decides it. `needless`: nothing is lost without it. `unsupported`: something may be.
    kind: Literal["tunable", "owned", "needless", "unsupported", "unknown"]
    key: str | None  # ours: to set it by, or in its place
    reason: str = ""  # why it is refused, with no full stop


def _owned(key: str, advice: str = "") -> Verdict:
    return Verdict("owned", key, f"Shardwise decides that. Set {advice or key}")


def _needless(why: str) -> Verdict:
    return Verdict("needless", None, f"{why}. Leave it out")


def _unsupported(why: str, key: str | None = None) -> Verdict:
    return Verdict("unsupported", key, f"{why}. " + (f"The nearest is {key}" if key else "Leave it out"))


_BATCH = _owned("train.batch_size", "train.batch_size (examples per step) and compute.micro_tokens")
_PRECISION, _STRATEGY, _OFFLOAD = _owned("compute.precision"), _owned("strategy"), _owned("offload")
_RECOMPUTATION = _owned("compute.gradient_checkpointing")
_CHANGES_THE_RESULT = "it would change what is learned"
_NOT_RUN = "Shardwise's engine and checkpoints have not been checked with it"
_SAVING = _needless("Shardwise sets what saving needs")
_LOGGING = _needless("Shardwise logs each step itself, and monitor.profile times it")

_DEEPSPEED = {
    "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps": _BATCH,
    "managed_gradient_accumulation dataloader_drop_last": _BATCH,
    "gradient_clipping": _owned("optim.max_grad_norm"),
    "fp16 bf16 bfloat16 amp torch_autocast data_types communication_data_type": _PRECISION,
    "seq_parallel_communication_data_type": _PRECISION,
    "optimizer": _owned("optim.lr", "optim.lr, optim.betas, optim.eps and optim.weight_decay, which are AdamW's"),
    "scheduler": _owned("optim.schedule", "optim.schedule and optim.warmup_steps"),
    "activation_checkpointing": _RECOMPUTATION,
    "compile": _owned("compute.compile"),
    "tensor_parallel": _owned("parallel.tensor"),
    "sequence_parallel_size": _owned("parallel.context"),
    "pipeline": _owned("parallel.pipeline"),
    "tensorboard wandb comet csv_monitor": _owned("monitor.trackers"),
    "aio": _owned("offload.aio", "offload.aio.NAME"),
    "checkpoint datastates_ckpt nebula": _SAVING,
    "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers": _LOGGING,
    "flops_profiler comms_logger": _LOGGING,
    "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer": _needless("the optimizer is always torch's AdamW"),
    "autotuning elasticity": _needless("`shardwise plan` chooses the layout, and a run resumes on any other"),
    "vocabulary_size disable_allgather": _needless("it has no effect on training"),
    "prescale_gradients gradient_predivide_factor gradient_allreduce_op": _needless(
        "Shardwise scales the gradients itself"
    ),
    "quantization weight_quantization quantize_training": _unsupported(_CHANGES_THE_RESULT, "method=qlora"),
    "data_efficiency curriculum_learning compression_training progressive_layer_drop": _unsupported(
        _CHANGES_THE_RESULT
    ),
    "sparse_attention sparse_gradients eigenvalue graph_harvesting": _unsupported("DeepSpeed has removed it"),
    "hybrid_engine expert_parallel use_data_before_expert_parallelism": _unsupported(_NOT_RUN),
    "deterministic_mode disable_python_gc": _unsupported(_NOT_RUN),
}

_ZERO = {
    "stage legacy_stage1": _STRATEGY,
    "offload_optimizer.device offload_param.device cpu_offload cpu_offload_param": _OFFLOAD,
    "offload_optimizer.nvme_path offload_param.nvme_path": _owned("offload.path"),
    "cpu_offload_use_pin_memory": _unsupported("DeepSpeed ignores it", f"{ZERO}.offload_optimizer.pin_memory"),
    "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save": _SAVING,
    "load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint": _SAVING,
    "allgather_partitions allgather_bucket_size": _needless(
        "DeepSpeed now gathers the updated weights in one call, so it has no effect"
    ),
    "compute_grad_norm ignore_unused_parameters override_module_apply memory_efficient_linear": _needless(
        "Shardwise's engine relies on DeepSpeed's default"
    ),
    "log_trace_cache_warnings enable_sanity_checks": _needless("it is for debugging DeepSpeed itself"),
    "save_muon_momentum_buffer_in_memory": _needless("the optimizer is always torch's AdamW"),
    "leaf_module stage3_module_granularity_threshold": _needless("Shardwise finds the blocks to gather as a whole"),
    "zero_quantized_weights zero_quantized_gradients zeropp_loco_param zenflow": _unsupported(_CHANGES_THE_RESULT),
    "zero_quantized_nontrainable_weights": _unsupported(_CHANGES_THE_RESULT, "method=qlora"),
    "zero_hpz_partition_size mics_shard_size mics_hierarchical_params_gather": _unsupported(
        _NOT_RUN, "strategy=fsdp_hybrid_shard"
    ),
    "reflow offload_optimizer.ratio offload_optimizer.super_offload offload_optimizer.cpuadam_cores_perc": _unsupported(
        "it needs DeepSpeed's own Adam, and the optimizer is always torch's"
    ),
    "round_robin_gradients": _unsupported("DeepSpeed then misreports where each weight is, which spoils checkpoints"),
    "parameter_alignment retain_gpu_grad_partition_until_step": _unsupported(_NOT_RUN),
}

# FSDP2's own, then those of FSDP1, Accelerate and transformers' Trainer.
_FSDP = {
    "mesh dp_mesh_dims sharding_strategy": _STRATEGY,
    "mp_policy mixed_precision mixed_precision_policy param_dtype reduce_dtype output_dtype": _PRECISION,
    "cast_forward_inputs": _PRECISION,
    "offload_policy cpu_offload offload_params": _owned("offload", "offload=cpu"),
    "activation_checkpointing": _RECOMPUTATION,
    "requires_gradient_sync requires_all_reduce is_last_backward": _needless("Shardwise says when a step reduces"),
    "gradient_divide_factor reduce_scatter_divide_factor": _needless("Shardwise scales the gradients itself"),
    "shard_placement_fn ignored_params ignored_modules unshard_in_backward": _unsupported(_NOT_RUN),
    "custom_all_gather custom_reduce_scatter all_reduce_hook post_optim_event": _unsupported("it takes code"),
    "force_sum_reduction_for_comms allocate_memory_from_process_group_for_comm symm_mem_for_comm": _unsupported(
        _NOT_RUN
    ),
    "reduce_scatter_unused_params reduce_scatter_max_input_buffers separate_reduce_scatter_group": _unsupported(
        _NOT_RUN
    ),
    "activation_checkpointing_offload xla xla_fsdp_v2 xla_fsdp_settings xla_fsdp_grad_ckpt": _unsupported(_NOT_RUN),
    "forward_prefetch": _owned(f"{FSDP}.modules_to_forward_prefetch", f"{FSDP}.modules_to_forward_prefetch=1"),
    "backward_prefetch": _needless(
        f"FSDP2 always gathers the next layer ahead, and {FSDP}.modules_to_backward_prefetch gathers more"
    ),
    "version": _needless("this is always FSDP2"),
    "use_orig_params limit_all_gathers": _needless("it is FSDP1's, and FSDP2 always works that way"),
    "auto_wrap_policy transformer_layer_cls_to_wrap transformer_cls_names_to_wrap min_num_params": _needless(
        "each layer of the model is always one unit"
    ),
    "cpu_ram_efficient_loading sync_module_states param_init_fn": _needless("each rank always loads only its shard"),
    "state_dict_type state_dict_config optim_state_dict_config": _SAVING,
}

# By config key.
REFUSED = {
    f"{prefix}.{name}": verdict
    for prefix, verdicts in ((DEEPSPEED, _DEEPSPEED), (ZERO, _ZERO), (FSDP, _FSDP))
    for names, verdict in verdicts.items()
    for name in names.split()
} | {"offload.aio.use_gds": _unsupported(_NOT_RUN)}
