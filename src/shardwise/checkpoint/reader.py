"""Finds the newest whole checkpoint, and reads it."""

import logging
from pathlib import Path

from shardwise.checkpoint.format import Checkpoint, list_checkpoints, remove_partial
from shardwise.config import Config
from shardwise.engines.ranks import Ranks
from shardwise.errors import UserError
from shardwise.model.tensorfiles import TensorFiles
from shardwise.model.weights import ModelWeights, Weights

log = logging.getLogger(__name__)


def newest_whole_checkpoint(folder: Path, ranks: Ranks) -> Checkpoint | None:
    """The ranks share the checksums. Damaged checkpoints that are passed over are set aside."""
    if ranks.is_main:
        remove_partial(folder)
    damaged: dict[Checkpoint, str] = {}
    for checkpoint in ranks.gather(list_checkpoints(folder))[0]:
        own_files = checkpoint.files()[ranks.rank :: ranks.size]
        if damage := next(filter(None, ranks.gather(checkpoint.damage(own_files))), None):
            damaged[checkpoint] = damage
            continue
        for bad, damage in damaged.items() if ranks.is_main else ():
            log.warning("Checkpoint %s is damaged: %s. Going back to step %d.", bad.path, damage, checkpoint.step)
            bad.set_aside()
        return checkpoint
    if damaged:
        listed = "; ".join(f"{bad.path.name}: {damage}" for bad, damage in damaged.items())
        raise UserError(
            f"Every checkpoint in {folder} is damaged ({listed}). Restore one, or start again with --fresh."
        )
    return None


def read_state(checkpoint: Checkpoint, kind: str) -> TensorFiles:
    return TensorFiles(checkpoint.files(kind))


def read_weights(config: Config, base: ModelWeights, source: Checkpoint | Path | None) -> Weights:
    """All of a model: what a checkpoint or an export holds, and the base for the rest. By default, the run's first."""
    if isinstance(source, Checkpoint):
        return Weights(base, config.train.seed, read_state(source, "weights"))
    return Weights.exported(config, base, source) if source else Weights.at_start(config, base)
