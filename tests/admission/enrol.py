"""One model's whole way in one process, held to plain transformers and peft: loading, two steps, and its exports."""

import hashlib
import json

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
from shardwise.model.build import read_model
from shardwise.model.weights import Weights
from shardwise.objectives import Supervised
from shardwise.stored.portable import plain_config
from shardwise.worker.packing_check import check_packing
from shardwise.worker.trainer import Trainer
from tests.tiny import blueprint_of, config_of, token_rows

ROWS = token_rows(8)
SETTINGS = "train.batch_size=4 train.shuffle=false optim.lr=1e-3 optim.schedule=constant optim.warmup_steps=0"


def enrol(base, folder, *settings):
    """Returns the engine. `folder` gets `whole`, and for adapters `adapter`."""
    settings = [*SETTINGS.split(), "method.rank=4", *settings]
    config = config_of(base, *settings)
    blueprint, stored = read_model(config, base)
    stored.check()
    fast_paths = {"fused_loss", "fused_norm", "fused_adapter"} - blueprint.architecture.obstacles.keys()
    blueprint = blueprint_of(base, *settings, fast_paths=fast_paths)
    engine = create_engine(blueprint, Ranks(0, 1, torch.device("cpu"), None), Weights(stored, 0), None)
    examples = [[TokenSequence(np.array(row["input_ids"]), np.array(row["labels"]))] for row in ROWS]
    data = TokenData(write_store(folder / "tokens", examples), None)
    check_packing(engine, data.train)
    assert engine.layout == blueprint.layout
    trainer = Trainer(engine, Supervised(), data)

    expected = reference.train(config, ROWS, ROWS)
    assert engine.trained.keys() == expected["weights"].keys()
    for number, step in enumerate(expected["steps"], 1):
        result = trainer.step(number)
        assert result.loss == pytest.approx(step["loss"], rel=1e-5)
        assert result.grad_norm == pytest.approx(step["grad_norm"], rel=1e-3 if number > 1 else 1e-4)

    loss = trainer.evaluate(data.train)
    for model in _exports(config, engine, base, folder):
        assert reference.mean_loss(model, ROWS) == pytest.approx(loss, rel=1e-5)
    return engine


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
