"""Finds the newest whole checkpoint."""

import logging
from pathlib import Path

from shardwise.checkpoint.format import Checkpoint, list_checkpoints, remove_partial
from shardwise.engines.ranks import Ranks
from shardwise.errors import UserError
from shardwise.model.tensorfiles import TensorFiles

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
