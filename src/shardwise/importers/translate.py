"""Which tool a file is for, and its way to a draft."""

from pathlib import Path

from shardwise.config.text import shortened
from shardwise.errors import UserError
from shardwise.importers import accelerate, axolotl, deepspeed, llama_factory, trl
from shardwise.importers.batch import resolve_batch
from shardwise.importers.draft import Draft
from shardwise.importers.keys import Keys, read_keys
from shardwise.importers.reconcile import reconcile
from shardwise.spec.tables import OBJECTIVES


def translate(path: Path, devices: int | None = None, nodes: int | None = None, objective: str | None = None) -> Draft:
    """The other arguments are what a file may not say. `devices` are those of one node."""
    if objective not in (None, *OBJECTIVES):
        raise UserError(f"--objective {shortened(str(objective))} is not known. Choose from {', '.join(OBJECTIVES)}.")
    keys = read_keys(path)
    draft = Draft(path, _tool(path, keys), list(keys.values()))
    if draft.tool == "TRL":
        trl.read_trl(draft, keys, objective)
    elif objective:
        raise UserError(f"--objective is for TRL's files, and {path} is {draft.tool}'s. Leave it out.")
    else:
        _READERS[draft.tool](draft, keys)
    resolve_batch(draft, devices, nodes)
    reconcile(draft)
    return draft


_READERS = {
    "Axolotl": axolotl.read_axolotl,
    "LLaMA-Factory": llama_factory.read_llama_factory,
    "Accelerate": accelerate.read_accelerate,
    "DeepSpeed": deepspeed.read_deepspeed,
}


def _tool(path: Path, keys: Keys) -> str:
    names = {*keys, *(name.partition(".")[0] for name in keys)}
    signs = {
        "Axolotl": axolotl.SIGNS,
        "LLaMA-Factory": llama_factory.SIGNS if "model_name_or_path" in names else (),
        "Accelerate": accelerate.SIGNS,
        "TRL": trl.SIGNS,
        "DeepSpeed": deepspeed.SIGNS,
    }
    for tool, telling in signs.items():
        if names.intersection(telling):
            return tool
    found = f"Its first key is {shortened(ascii(next(iter(keys))))}" if keys else "It has no keys"
    raise UserError(
        f"{path} is not a config of a known tool. {found}, and it lacks base_model (Axolotl), model_name_or_path "
        "(LLaMA-Factory, TRL), distributed_type (Accelerate) and zero_optimization (DeepSpeed)."
    )
