"""An `fsdp_config`, as Accelerate, Axolotl and transformers' Trainer spell it."""

from shardwise.importers.draft import Draft
from shardwise.importers.engines import carry_options
from shardwise.importers.keys import Key, Keys
from shardwise.importers.tables import Table, apply, choice, unless_off, unsupported, when_on
from shardwise.spec.options import FSDP

_NAMES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard")  # Accelerate also numbers them, from 1
_STRATEGIES = {word: f"fsdp_{name}" for number, name in enumerate(_NAMES, 1) for word in (name, str(number))}
_NO_SUCH_MODE = unsupported("there is no strategy like {}. The nearest is strategy=fsdp_hybrid_shard")

_KEYS: Table = {
    "reshard_after_forward": choice(
        "strategy", _STRATEGIES | {"true": "fsdp_full_shard", "false": "fsdp_shard_grad_op"}, _NO_SUCH_MODE
    ),
    "sharding_strategy": choice("strategy", _STRATEGIES, _NO_SUCH_MODE),
    "offload_params cpu_offload": when_on("offload", "cpu"),
    "cpu_offload_pin_memory": lambda draft, key: draft.set(f"{FSDP}.pin_memory", key.text, key),
    "activation_checkpointing": when_on("compute.gradient_checkpointing", "full"),
    "forward_prefetch": when_on(f"{FSDP}.modules_to_forward_prefetch", 1),
}


def read_fsdp(draft: Draft, keys: Keys) -> None:
    if not keys:
        return
    draft.defaults({"strategy": "fsdp_full_shard"})
    for section in (keys, Keys({name.removeprefix("fsdp_"): key for name, key in keys.items()})):
        apply(_KEYS, draft, section)
    carry_options(draft, keys, FSDP)


@unless_off
def fsdp_modes(draft: Draft, key: Key) -> None:
    """The Trainer's `fsdp`: true, or words such as `full_shard auto_wrap`."""
    words = " ".join(key.names).lower().split()
    draft.set("strategy", next((_STRATEGIES[word] for word in words if word in _NAMES), "fsdp_full_shard"), key)
    if "offload" in words:
        draft.set("offload", "cpu", key)
    if others := set(words) - {*_NAMES, "true", "offload", "auto_wrap"}:
        key.unsupported(f"there is nothing like {', '.join(sorted(others))}")
