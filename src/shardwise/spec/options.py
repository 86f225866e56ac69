"""The options of DeepSpeed and FSDP that a user may set. None changes what is learned.

Importing either library imports torch, so they are listed here. tests/engines/test_options.py holds the list to the
libraries' own schemas.
"""

from dataclasses import dataclass

from shardwise.spec.tables import OFFLOAD_STRATEGIES, STRATEGIES, ZERO_SWAP_BUFFERS

DEEPSPEED, FSDP, AIO = SECTIONS = ("strategy.deepspeed", "strategy.fsdp", "offload.aio")
ZERO = f"{DEEPSPEED}.zero_optimization"
OFFLOADS = ("none", *OFFLOAD_STRATEGIES)

MOST_ELEMENTS = 2**63 - 1
_STAGES = ("zero1", "zero2", "zero3")
_STAGES_1_AND_2, _STAGE_3 = _STAGES[:2], _STAGES[2:]
_MESH = tuple(name for name, row in STRATEGIES.items() if row.is_mesh)
_SHARDING = tuple(name for name in _MESH if STRATEGIES[name].stage)
_RESHARDING = tuple(name for name in _MESH if STRATEGIES[name].stage == 3)
_NVME = ("nvme",)


@dataclass(frozen=True)
class Option:
    meaning: str
    numbers: range | None  # None for true or false
    strategies: tuple[str, ...]  # under which it has an effect
    offloads: tuple[str, ...] = OFFLOADS  # likewise


def _at_least(least: int) -> range:
    return range(least, MOST_ELEMENTS + 1)


_ZERO = {
    "reduce_bucket_size": Option("Gradient elements reduced at once.", _at_least(1), _STAGES),
    "overlap_comm": Option("Reduce gradients while the backward pass goes on.", None, _STAGES),
    "contiguous_gradients": Option("Copy gradients into one bucket as they appear.", None, _STAGES),
    "reduce_scatter": Option("Reduce to each shard's owner, not to all ranks.", None, _STAGES),
    "use_multi_rank_bucket_allreduce": Option("Reduce all ranks' parts of a bucket together.", None, _STAGES_1_AND_2),
    "sub_group_size": Option("Elements of a rank that are updated at once.", _at_least(0), _STAGE_3),
    "stage3_prefetch_bucket_size": Option("Elements gathered ahead of their use.", _at_least(0), _STAGE_3),
    "stage3_max_live_parameters": Option("Gathered elements at which prefetching stops.", _at_least(0), _STAGE_3),
    "stage3_max_reuse_distance": Option(
        "A weight stays gathered if it is used again within this many elements.", _at_least(0), _STAGE_3
    ),
    "stage3_param_persistence_threshold": Option(
        "A weight of up to this many elements always stays gathered.", _at_least(0), _STAGE_3
    ),
    "stage3_model_persistence_threshold": Option("The most elements that do so in all.", _at_least(0), _STAGE_3),
    "stage3_allgather_sequential": Option("Gather weight by weight, with no flat buffer.", None, _STAGE_3),
    "stage3_use_all_reduce_for_fetch_params": Option("Gather weights by an all-reduce.", None, _STAGE_3),
    "offload_optimizer.pin_memory": Option("Page-lock the optimizer's host memory.", None, _STAGES, OFFLOADS[1:]),
    "offload_optimizer.buffer_count": Option("Swap buffers of one sub-group each.", range(4, 1025), _STAGE_3, _NVME),
    "offload_optimizer.pipeline_read": Option("Read the next sub-group during an update.", None, _STAGE_3, _NVME),
    "offload_optimizer.pipeline_write": Option("Write the last sub-group during an update.", None, _STAGE_3, _NVME),
    "offload_optimizer.fast_init": Option("Make the master weights through the swap buffers.", None, _STAGE_3, _NVME),
    "offload_param.pin_memory": Option("Page-lock the weights' host memory.", None, _STAGE_3, ("cpu", "nvme")),
    "offload_param.buffer_count": Option("Swap buffers for weights.", range(ZERO_SWAP_BUFFERS, 1025), _STAGE_3, _NVME),
    "offload_param.buffer_size": Option("Elements in each of those.", _at_least(1), _STAGE_3, _NVME),
    "offload_param.max_in_cpu": Option("Elements of a rank kept in RAM, not on disk.", _at_least(0), _STAGE_3, _NVME),
}

# Each is an argument of `fully_shard` or of its offload policy, or with `set_` before it a method of `FSDPModule`.
_FSDP = {
    "reshard_after_forward": Option("Free a layer's weights between its two passes.", None, _RESHARDING),
    "reshard_after_backward": Option("Free them between the micro-batches of a step.", None, _SHARDING),
    "modules_to_forward_prefetch": Option("Layers gathered ahead in the forward pass.", range(1, 1025), _SHARDING),
    "modules_to_backward_prefetch": Option("Layers gathered ahead in the backward pass.", range(1, 1025), _RESHARDING),
    "pin_memory": Option("Page-lock the host memory of what is offloaded.", None, _MESH, ("cpu",)),
}

_AIO = {
    # Direct I/O takes whole disk blocks.
    "block_size": Option(
        "Bytes in one request. A tensor that is smaller stays in RAM.", range(4096, 2**30 + 1, 4096), _STAGE_3, _NVME
    ),
    "queue_depth": Option("Requests in flight, for each thread.", range(1, 1025), _STAGE_3, _NVME),
    "intra_op_parallelism": Option("Threads that share one read or write.", range(1, 65), _STAGE_3, _NVME),
    "single_submit": Option("Submit requests one by one.", None, _STAGE_3, _NVME),
    "overlap_events": Option("Submit more before all have completed.", None, _STAGE_3, _NVME),
}

# By config key.
OPTIONS = {
    f"{prefix}.{name}": option
    for prefix, options in ((ZERO, _ZERO), (FSDP, _FSDP), (AIO, _AIO))
    for name, option in options.items()
}
