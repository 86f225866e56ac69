"""The independent reference, which `doctor --train` uses too, with the parity test's settings."""

import hashlib
from itertools import product

import torch
from safetensors.torch import save_file

from shardwise.checkpoint.format import FileEntry, Manifest, commit
from shardwise.config import compose
from shardwise.doctor.training import reference
from shardwise.doctor.training.reference import label_count, load, summed_loss, supervised
from tests.objectives import plain
from tests.parity.cases import BATCH, LR, MAX_GRAD_NORM, RANK, SAVE_AT, STEPS, WEIGHT_DECAY

__all__ = ["label_count", "load", "mean_loss", "summed_loss", "supervised", "train"]


@torch.no_grad()
def mean_loss(model, rows):
    return sum(summed_loss(model, row).item() for row in rows) / label_count(rows)


def train(folder, learned, rows, eval_rows):
    settings = [f"model.name={folder}", *learned, f"method.rank={RANK}", f"train.batch_size={BATCH}"]
    settings += [f"optim.lr={LR}", f"optim.weight_decay={WEIGHT_DECAY}", f"optim.max_grad_norm={MAX_GRAD_NORM}"]
    config, loss = compose(None, settings), supervised
    if not config.objective.spec.is_supervised:
        loss = plain.loss_of(config.objective, load(folder, config.method.name), held_out=eval_rows)
    return reference.train(config, rows[: STEPS * BATCH], eval_rows, loss)


def save_halfway(run, base, learned, rows):
    """A checkpoint of step SAVE_AT that no engine wrote, dealt out as by five ranks, which no launch has."""
    state, staging, files = train(base, learned, rows[: SAVE_AT * BATCH], rows[:1]), run / "checkpoints/staging", {}
    staging.mkdir(parents=True)
    for kind, rank in product(("weights", "exp_avg", "exp_avg_sq"), range(5)):
        path = staging / f"{kind}-{rank:05d}.safetensors"
        save_file({name: state[kind][name] for name in list(state[kind])[rank::5]}, path)
        files[path.name] = FileEntry(bytes=path.stat().st_size, sha256=hashlib.sha256(path.read_bytes()).hexdigest())
    shapes = {name: tuple(value.shape) for name, value in state["weights"].items()}
    commit(staging, Manifest(step=SAVE_AT, dtype="float32", tensors=shapes, files=files), keep=1)
