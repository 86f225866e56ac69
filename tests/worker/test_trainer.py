from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shardwise.config import compose
from shardwise.data.store import TokenData, TokenSequence, write_store
from shardwise.engines.base import create_engine
from shardwise.engines.ranks import Ranks
from shardwise.objectives import Supervised, Weighing
from shardwise.spec.layout import Layout
from shardwise.worker.trainer import Trainer
from tests.parity import reference
from tests.tiny import blueprint_of, save_model, token_rows, weights_of


def test_the_next_step_is_packed_while_this_one_runs(tmp_path, monkeypatch):
    rows = [np.array([step, step], np.int32) for step in range(1, 6)]
    data = TokenData(write_store(tmp_path, [[TokenSequence(row, row)] for row in rows]), None)
    settings = "train.batch_size=1 train.shuffle=false run.skip_steps=3"
    events = []

    def train_step(batches, divisor, lr, meanwhile):
        events.append(f"begin {batches[0].tokens[0]}")
        meanwhile()
        events.append("end")
        return 1.0, 1.0

    ranks = SimpleNamespace(device=torch.device("cpu"))
    engine = SimpleNamespace(model=torch.nn.Identity(), ranks=ranks, train_step=train_step, replica=0)
    engine.dropout_stream = engine.waited_seconds = 0
    engine.config, engine.layout = compose(None, settings.split()), Layout(micro_tokens=9)
    trainer = Trainer(engine, Supervised(), data)
    packed = trainer._packed
    monkeypatch.setattr(trainer, "_packed", lambda step: events.append(f"pack {step}") or packed(step))
    for step in range(1, 6):
        trainer.step(step)
    assert ", ".join(events) == (
        "pack 1, begin 1, pack 2, end, begin 2, pack 3, end, pack 4, begin 4, pack 5, end, begin 5, end"
    )


class Contrast:
    """Not a mean over labels: it wants each example's first sequence to be likelier than its second."""

    def weigh(self, examples, losses):
        margins = np.diff(losses().reshape(-1, 2))
        slopes = 1 / (1 + np.exp(margins))
        return Weighing(np.hstack([slopes, -slopes]).flatten(), len(examples), np.logaddexp(0, -margins).sum())


@pytest.mark.parametrize("fast_paths", [(), ("fused_loss",)])
def test_another_objective_needs_nothing_of_the_loop_or_the_engine(tmp_path, fast_paths):
    base, rows = save_model(tmp_path / "base"), token_rows(6)
    pairs = list(zip(rows[::2], rows[1::2], strict=True))
    examples = [[TokenSequence(np.array(row["input_ids"]), np.array(row["labels"])) for row in pair] for pair in pairs]
    data = TokenData(write_store(tmp_path / "tokens", examples), None)
    blueprint = blueprint_of(base, "compute.micro_tokens=40", fast_paths=fast_paths)
    engine = create_engine(blueprint, Ranks(0, 1, torch.device("cpu"), None), weights_of(base), None)
    trainer = Trainer(engine, Contrast(), data)
    evaluated, result = trainer.evaluate(data.train), trainer.step(1)

    stock = reference.load(base, "full")
    margins = [reference.summed_loss(stock, second) - reference.summed_loss(stock, first) for first, second in pairs]
    (expected := -torch.nn.functional.logsigmoid(torch.stack(margins)).mean()).backward()
    assert (evaluated, result.loss) == pytest.approx((expected.item(), expected.item()), rel=1e-5)
    norm = torch.cat([parameter.grad.flatten() for parameter in stock.parameters()]).norm().item()
    assert result.grad_norm == pytest.approx(norm, rel=1e-4)
