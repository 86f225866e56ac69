"""One model's whole way in one process, held to plain transformers and peft: loading, two steps, and its exports."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwise.checkpoint.format import FileEntry, Manifest, commit, list_checkpoints
from shardwise.checkpoint.huggingface import write_export
from shardwise.data.store import TokenData, TokenSequence, write_store
from shardwise.doctor.training import reference
from shardwise.engines.base import create_engine
from shardwise.engines.ranks import Ranks
from shardwise.engines.zero.settings import deepspeed_settings
from shardwise.model.build import read_model
from shardwise.model.weights import Weights
from shardwise.stored.portable import plain_config
from shardwise.worker.packing_check import check_packing
from shardwise.worker.trainer import Trainer
from tests.parity.reference import mean_loss
from tests.tiny import config_of, token_rows

ROWS = token_rows(6)
SETTINGS = "train.batch_size=3 train.shuffle=false optim.lr=1e-3 optim.schedule=constant optim.warmup_steps=0"


def enrol(base, folder, *settings):
    """Returns the engine and the reference's steps. `folder` gets `whole`, and for adapters `adapter`."""
    trainer = trainer_of(base, folder, Ranks(0, 1, torch.device("cpu"), None), *settings)
    expected = reference.train(trainer.config, ROWS, ROWS[:1])
    assert trainer.engine.trained.keys() == expected["weights"].keys()
    assert_steps(trainer, expected["steps"])
    loss = trainer.evaluate()["loss"].mean()
    for model in _exports(trainer.config, trainer.engine, base, folder):
        assert mean_loss(model, ROWS) == pytest.approx(loss, rel=1e-5)
    return trainer.engine, expected["steps"]


def trainer_of(base, folder, ranks, *settings):
    config = config_of(
        base, *SETTINGS.split(), "method.rank=4", "hardware=cpu", f"cluster.devices={ranks.size}", *settings
    )
    blueprint, stored = read_model(config, base)
    stored.check()
    examples = [[TokenSequence(np.array(row["input_ids"]), np.array(row["labels"]))] for row in ROWS]
    data = TokenData(store := write_store(folder / "tokens", examples), store)
    if blueprint.layout.strategy.is_deepspeed:
        (folder / "zero.json").write_text(
            json.dumps(deepspeed_settings(config, blueprint.layout, blueprint.architecture))
        )
    fast_paths = frozenset({"fused_loss", "fused_norm", "fused_adapter"} - blueprint.architecture.obstacles.keys())
    engine = create_engine(replace(blueprint, fast_paths=fast_paths), ranks, Weights(stored, 0), folder / "zero.json")
    check_packing(engine, data.train)
    assert engine.layout == blueprint.layout
    return Trainer(engine, data)


def assert_steps(trainer, expected):
    """Adam's first update magnifies the rounding in gradients that are all but zero."""
    for number, step in enumerate(expected, 1):
        result = trainer.step(number)
        assert result.loss == pytest.approx(step["loss"], rel=1e-5)
        assert result.grad_norm == pytest.approx(step["grad_norm"], rel=1e-3 if number > 1 else 1e-4)


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def _exports(config, engine, base, folder):
    (skeleton := folder / "skeleton").mkdir()
    (skeleton / "config.json").write_text(json.dumps(plain_config(json.loads((base / "config.json").read_text()))))
    checkpoint = _checkpoint(engine, folder / "checkpoints")
    write_export(config, checkpoint, skeleton, folder / "whole", base, merge=config.method.adapters)
    assert tensors_in(folder / "whole").keys() == tensors_in(base).keys()
    yield reference.load(folder / "whole", "full")
    if config.method.adapters:
        from peft import PeftModel

        write_export(config, checkpoint, skeleton, folder / "adapter")
        yield PeftModel.from_pretrained(reference.load(base, config.method.name), folder / "adapter")


def _checkpoint(engine, folder):
    (staging := folder / "staging").mkdir(parents=True)
    weights, path = (
        {name: engine.read(name, "weights") for name in engine.trained},
        staging / "weights-00000.safetensors",
    )
    save_file(weights, path)
    files = {path.name: FileEntry(bytes=path.stat().st_size, sha256=hashlib.sha256(path.read_bytes()).hexdigest())}
    shapes = {name: tuple(value.shape) for name, value in weights.items()}
    commit(staging, Manifest(step=2, dtype="float32", tensors=shapes, files=files), keep=1)
    return list_checkpoints(folder)[0]
