"""A user's script, as the program that launchers start, and what its settings mean to Accelerate."""

from dataclasses import dataclass
from typing import Any

from shardwise.config import Config
from shardwise.config.idle_options import heeding_strategies
from shardwise.config.rules import check_rules
from shardwise.engines.zero.for_scripts import script_settings
from shardwise.errors import UserError
from shardwise.hardware.target import with_target
from shardwise.launchers.program import Program, remove_swap_folder
from shardwise.run.record import Record
from shardwise.spec.options import FSDP
from shardwise.spec.tables import OFFLOAD_STRATEGIES, STRATEGIES

_RESHARD = f"{FSDP}.reshard_after_forward"  # the one option of FSDP that Accelerate's config has


@dataclass(kw_only=True)
class Script(Program):
    module: str = "shardwise.worker.script"
    record: Record

    def deepspeed_settings(self) -> dict[str, Any] | None:
        return script_settings(self.config) if STRATEGIES[self.config.strategy.name].is_deepspeed else None

    def accelerate_settings(self) -> dict[str, Any]:
        config, strategy = self.config, STRATEGIES[self.config.strategy.name]
        if strategy.is_deepspeed:
            settings = super().accelerate_settings()
            # The script works in another folder than launch/.
            settings["deepspeed_config"]["deepspeed_config_file"] = f"{config.run.dir}/launch/deepspeed.json"
            return settings
        return _fsdp_settings(config) if strategy.is_mesh else super().accelerate_settings()

    def accelerate_options(self) -> list[str]:
        return precision_options(self.config)

    def clean_up(self) -> None:
        remove_swap_folder(self.config)


def precision_options(config: Config) -> list[str]:
    """Accelerate refuses this in a config file that names a DeepSpeed JSON."""
    precision = config.compute.precision
    return ["--mixed_precision", precision] if precision in ("bf16", "fp16") else []


def resolve_auto(asked: Config) -> Config:
    """With the hardware, the devices and the strategy chosen. An open precision is left to the script."""
    config = with_target(asked).replace({"compute.precision": asked.compute.precision})
    if config.strategy.name == "auto":
        config = config.replace({"strategy.name": _simplest_strategy(config)})
    if problem := _beyond_accelerate(config):
        raise UserError(problem)
    check_rules(config)
    return config


def _simplest_strategy(config: Config) -> str:
    """Nothing is known of the model, so nothing can be planned."""
    usual = ("ddp", "zero2", "zero3", "fsdp_full_shard", "fsdp_hybrid_shard")
    able = ["fsdp_hybrid_shard"] if config.parallel.shard_group else OFFLOAD_STRATEGIES.get(config.offload.name, usual)
    return next((name for name in able if name in heeding_strategies(config)), able[0])


def _beyond_accelerate(config: Config) -> str | None:
    strategy = STRATEGIES[config.strategy.name]
    if config.compute.precision == "pure_bf16":
        return "compute.precision=pure_bf16 is up to a script, which loads its own weights. Use bf16, or auto."
    if config.compute.precision == "fp16" and config.hardware.is_cpu:
        return "compute.precision=fp16 needs GPUs for a script: on CPUs Accelerate leaves it out. Use bf16, or auto."
    if not strategy.is_mesh:
        return None
    if config.hardware.is_cpu:
        return (
            f"strategy={strategy.name} needs GPUs for a script: on CPUs Accelerate would silently leave FSDP out. "
            f"Use strategy={f'zero{strategy.stage}' if strategy.stage else 'ddp'}, or name a GPU with hardware=."
        )
    if not strategy.stage or (strategy.is_hybrid and _shard_group(config) == 1 < config.world_size):
        groups = " in groups of one device" if strategy.stage else ""
        return f"strategy={strategy.name}{groups} shards nothing, which Accelerate's FSDP2 refuses. Use strategy=ddp."
    if others := [key for key in config.options if key.startswith(FSDP) and key != _RESHARD]:
        return f"Accelerate's config has no way to give a script {others[0]}. Leave it out, and set it in the script."
    return None


def _shard_group(config: Config) -> int:
    return config.parallel.shard_group or int(config.cluster.devices)


def _fsdp_settings(config: Config) -> dict[str, Any]:
    strategy = STRATEGIES[config.strategy.name]
    settings = {
        "distributed_type": "FSDP",
        "fsdp_config": {
            "fsdp_version": 2,
            "fsdp_reshard_after_forward": config.options.get(_RESHARD, strategy.stage == 3),
            "fsdp_offload_params": config.offload.name == "cpu",
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_state_dict_type": "FULL_STATE_DICT",  # with any other, `Trainer.save_model` writes nothing
        },
    }
    if strategy.is_hybrid and (group := _shard_group(config)) < config.world_size:
        settings["parallelism_config"] = {
            "parallelism_config_dp_replicate_size": config.world_size // group,
            "parallelism_config_dp_shard_size": group,
        }
    return settings
