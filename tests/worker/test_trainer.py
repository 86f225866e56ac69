from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch

from shardwise.config import compose
from shardwise.data.store import TokenData, TokenSequence, write_store
from shardwise.spec.layout import Layout
from shardwise.worker.trainer import Trainer


def test_the_next_step_is_packed_while_this_one_runs(tmp_path, monkeypatch):
    rows = [np.array([step, step], np.int32) for step in range(1, 6)]
    data = TokenData(write_store(tmp_path, [[TokenSequence(row, row)] for row in rows]), None)
    settings = "train.batch_size=1 train.shuffle=false run.skip_steps=3"
    events = []

    def train_step(batches, divisor, lr, meanwhile, check_objective):
        events.append(f"begin {batches[0].tokens[0]}")
        meanwhile()
        events.append("end")
        return np.ones(1), 1.0

    ranks = SimpleNamespace(device=torch.device("cpu"))
    engine = SimpleNamespace(model=torch.nn.Identity(), ranks=ranks, train_step=train_step, replica=0)
    engine.model.is_packed = True
    engine.dropout_stream, engine.waited_seconds, engine.loss_scale = 0, 0, None
    engine.blueprint = SimpleNamespace(architecture=SimpleNamespace(attention_widths=Counter()))
    engine.config, engine.layout = compose(None, settings.split()), Layout(micro_tokens=9)
    trainer = Trainer(engine, data)
    packed = trainer._packed
    monkeypatch.setattr(trainer, "_packed", lambda step: events.append(f"pack {step}") or packed(step))
    for step in range(1, 6):
        trainer.step(step)
    assert ", ".join(events) == (
        "pack 1, begin 1, pack 2, end, begin 2, pack 3, end, pack 4, begin 4, pack 5, end, begin 5, end"
    )
