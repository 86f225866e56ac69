"""A trainer in this process, on one rank."""

from dataclasses import replace
from pathlib import Path

import torch

from shardwise.data.prepare import prepare
from shardwise.engines.base import create_engine
from shardwise.engines.ranks import Ranks
from shardwise.model.build import read_model
from shardwise.model.weights import Weights
from shardwise.worker.trainer import Trainer
from tests.tiny import config_of

IN_ORDER = ("train.shuffle=false", "optim.schedule=constant", "optim.warmup_steps=0")


def trainer_of(model, data, *settings):
    config = config_of(model, f"data.path={data}", "hardware=cpu", *IN_ORDER, *settings)
    blueprint, stored = read_model(config, Path(config.model.name))
    blueprint, ranks = replace(blueprint, fast_paths=frozenset({"fused_loss"})), Ranks(0, 1, torch.device("cpu"), None)
    trainer = Trainer(create_engine(blueprint, ranks, Weights.at_start(config, stored), None), prepare(config).tokens)
    if config.objective.spec.has_reference:
        trainer.train.reference = trainer.scored(trainer.train, range(len(trainer.train)), lambda: None)
    return trainer
