"""The contents of `deepspeed.json`. No torch here: the login node writes it."""

import hashlib
import math
from pathlib import Path
from typing import Any

from shardwise.config import Config
from shardwise.spec.architecture import Architecture, zero_bucket
from shardwise.spec.layout import Layout
from shardwise.spec.tables import ZERO_SUB_GROUP, ZERO_SWAP_BUFFERS

# DeepSpeed rounds each swapped tensor up to a whole number of disk blocks.
_SWAP_ALIGNMENT = 1024 * 1024


def swap_folder(config: Config) -> Path | None:
    """One per run, so that jobs on the same node do not write over each other."""
    if config.offload.name != "nvme" or not config.offload.path:
        return None
    run = hashlib.sha256(bytes(Path(config.run.dir or "").resolve())).hexdigest()[:12]
    return Path(config.offload.path) / f"shardwise-{run}"


def deepspeed_settings(config: Config, layout: Layout, model: Architecture) -> dict[str, Any]:
    bucket = zero_bucket(model)
    zero: dict[str, Any] = {"stage": layout.strategy.stage, "reduce_bucket_size": bucket}
    if layout.strategy.stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 2 * model.largest_parameter,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": min(100_000, bucket // 64),  # norms stay whole
            "sub_group_size": ZERO_SUB_GROUP,
        }
    settings = {
        # The loop scales the loss and says when a step ends, so DeepSpeed has nothing to count or divide.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.optim.max_grad_norm,
        "zero_optimization": zero | _offload(config, layout, model),
        # torch's fused AdamW runs on the CPU too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
    }
    return settings | _precision(layout)


def _precision(layout: Layout) -> dict[str, Any]:
    pure = layout.precision.master == "bfloat16"
    settings: dict[str, Any] = {"communication_data_type": "bf16" if pure else "fp32"}
    # Stage 0 has no master weights of its own, so it takes the model in the dtypes that DDP does.
    if layout.precision.is_16_bit and layout.strategy.stage > 0:
        settings["bf16"] = {"enabled": True, "bf16_master_weights_and_grads": pure, "bf16_optimizer_states": pure}
        settings["data_types"] = {"grad_accum_dtype": "bf16" if pure else "fp32"}
    return settings


def _offload(config: Config, layout: Layout, model: Architecture) -> dict[str, Any]:
    if not layout.offloads:
        return {}
    place: dict[str, Any] = {"device": "cpu", "pin_memory": not config.hardware.is_cpu}
    if layout.offload == "cpu_optimizer":
        return {"offload_optimizer": place}
    if layout.offload == "cpu":
        return {"offload_optimizer": place, "offload_param": place}
    place |= {"device": "nvme", "pin_memory": False, "nvme_path": str(swap_folder(config))}
    largest_piece = math.ceil(model.largest_parameter / layout.world_size / _SWAP_ALIGNMENT) * _SWAP_ALIGNMENT
    buffers = {"buffer_size": largest_piece, "buffer_count": ZERO_SWAP_BUFFERS, "max_in_cpu": 0}
    # Reading one parameter's state swaps in its whole sub-group, so each large matrix gets its own.
    return {"offload_optimizer": place, "offload_param": place | buffers, "sub_group_size": _SWAP_ALIGNMENT}
