"""One rank's work on the host for a step, by the number of replicas.

    python -m benchmarks.host_scale

It runs the real trainer, metrics and stop check as rank 0, around an engine that computes nothing. What the other ranks
would send is recorded first, by one rank that reads everything. The figures are CPU time with the data in memory: they
leave out the network and the disk.
"""

import json
import os
import statistics
import tempfile
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.common import describe_machine
from shardwise.config import compose
from shardwise.data import packing
from shardwise.data.peers import Peers
from shardwise.data.store import IS_GOOD, IS_PAIR, NO_LABEL, TokenData, TokenSequence, write_store
from shardwise.run.folder import RunFolder
from shardwise.spec.layout import Layout
from shardwise.stored.describe import model_architecture
from shardwise.worker.observers.measuring import Measuring
from shardwise.worker.stopping import StopCheck
from shardwise.worker.trainer import Trainer

# The objective, the number of different 500-token prompts, and the replies to each example's.
CASES = {
    "SFT": ("sft", 0, 1),
    "SFT, one prompt": ("sft", 1, 1),
    "SFT, 16 prompts": ("sft", 16, 1),
    "DPO": ("dpo", 16, 2),
    "ORPO": ("orpo", 16, 2),
    "SimPO": ("simpo", 16, 2),
    "KTO": ("kto", 16, 1),
}
# Replicas, and examples for each. Larger steps take long to record, so only some cases have them.
SIZES, LARGER, LARGER_CASES = [(8, 8), (64, 8), (1024, 8)], [(1024, 64), (16384, 2)], ["SFT", "SFT, 16 prompts", "DPO"]
MICRO_TOKENS, REPEATS = 8192, 5


@dataclass(frozen=True)
class Replay(Peers):
    """At a size of 1 it records a step's tables. At more it gets those back, and other ranks' figures are its own."""

    tables: deque = field(default_factory=deque)
    sent: list = field(default_factory=list)

    @classmethod
    def of(cls, size, tables):
        def summed(table):
            sent.append(table.nbytes)
            if size == 1:
                tables.append(table)
                return table
            tables.rotate(-1)
            assert tables[-1].shape == table.shape
            return tables[-1].copy()

        sent = []
        return cls(0, size, summed, tables, sent)

    def each(self, *values):
        self.sent.append(8 * self.size * len(values))
        return np.tile(np.array(values, float), (self.size, 1))

    def joined(self, rows):
        self.each(*rows.shape)
        return self.sum(rows if self.size == 1 else np.zeros_like(self.tables[0]))


def make_store(folder, count, objective, prompts, sides):
    random = np.random.RandomState(0)
    starts = random.randint(0, 30000, (max(1, prompts), 500 if prompts else 1))

    def example():
        prompt = starts[random.randint(len(starts))]
        replies = (random.randint(0, 30000, 2 + int(random.lognormal(5, 0.7))) for _ in range(sides))
        return [TokenSequence(np.append(prompt, each), np.append(0 * prompt + NO_LABEL, each)) for each in replies]

    write_store(folder / "train", (example() for _ in range(count)))
    if objective != "sft":
        (folder / "train/numbers.json").write_text(json.dumps([IS_PAIR if sides == 2 else IS_GOOD]))
        (np.arange(count) % 2.0).tofile(folder / "train/numbers.bin")
    return TokenData.open(folder)


def rank_0(folder, data, objective, replicas, examples, peers):
    """Returns a function that makes a step."""
    settings = [f"objective={objective}", f"train.batch_size={examples}", "train.steps=2", "hardware=h100_80gb"]
    config, layout = compose(None, ["model=llama3_8b", *settings]), Layout(nodes=replicas, micro_tokens=MICRO_TOKENS)
    ranks = SimpleNamespace(rank=0, size=replicas, is_main=True, device=torch.device("cpu"), peers=peers)

    def sequence_losses(batches):
        return np.linspace(100, 200, batches[0].step_sequences)

    def train_step(batches, divisor, lr, meanwhile, check_objective):
        losses = sequence_losses(batches)
        for batch in batches:
            if batch.late_weights and batch.label_weights.any():
                batch.late_weights(losses)
        meanwhile()
        return losses, 1.0

    engine = SimpleNamespace(config=config, layout=layout, ranks=ranks, replica=0, model=torch.nn.Identity())
    engine.blueprint = SimpleNamespace(layout=layout, architecture=model_architecture(config.model))
    engine.train_step, engine.sequence_losses, engine.model.is_packed = train_step, sequence_losses, True
    engine.dropout_stream, engine.waited_seconds, engine.loss_scale = 0, 0, None
    trainer = Trainer(engine, data)
    if config.objective.spec.has_reference:
        trainer.train.reference = np.full(trainer.train.ends[-1], 150.0)
    lock = SimpleNamespace(verify=lambda: None, holder=lambda: None)
    worker = SimpleNamespace(config=config, ranks=ranks, folder=RunFolder(folder), lock=lock)
    measuring, stop = (
        Measuring(worker, trainer),
        StopCheck(worker, SimpleNamespace(received=False, parent=os.getppid())),
    )

    def step():
        """The last, so that all of its packing counts and none of the next one's."""
        started = time.process_time()
        measuring.after_step(trainer.step(2))
        assert stop(2) is None
        return 1000 * (time.process_time() - started)

    return step


def busiest_ratio(data, replicas, examples, objective):
    """The computed tokens of the busiest replica, over those when the step is sorted by its very tokens."""
    units = packing.units_of([data.train[index] for index in range(examples)], together=objective != "sft")

    def busiest():
        packed = packing.pack_together(units, replicas, MICRO_TOKENS, share=True)
        return max(sum(packing.computed_tokens(group, share=True) for group in groups) for groups in packed)

    by_sketches = busiest()
    with patch.object(packing, "FEW_REPLICAS", replicas):
        return by_sketches / busiest()


def row(folder, name, replicas, each):
    objective, examples, tables = CASES[name][0], replicas * each, deque()
    data = make_store(folder, examples, *CASES[name])
    rank_0(folder, data, objective, replicas, examples, Replay.of(1, tables))()
    step = rank_0(folder, data, objective, replicas, examples, peers := Replay.of(replicas, tables))
    step()
    exchanged = f"{len(peers.sent)}, {sum(peers.sent) / 1e6:.2f} MB"
    divided, whole, ratio = statistics.median(step() for _ in range(REPEATS)), "", ""
    if (replicas, each) in SIZES:
        with patch.object(packing, "FEW_REPLICAS", replicas):
            undivided = rank_0(folder, data, objective, replicas, examples, Replay.of(replicas, deque()))
            whole = f"{min(undivided() for _ in range(1 if examples > 1000 else REPEATS)):,.0f}"
        ratio = f"{busiest_ratio(data, replicas, examples, objective):.3f}"
    return f"| {name} | {replicas:,} x {each} | {whole} | {divided:.0f} | {exchanged} | {ratio} |"


def main():
    torch.set_num_threads(1)
    print(describe_machine())
    print(
        "| Data | Replicas x examples | Undivided, ms | Divided, ms | Exchanges | Busiest replica |\n"
        + "|---" * 6
        + "|"
    )
    for name in CASES:
        for replicas, each in SIZES + LARGER * (name in LARGER_CASES):
            with tempfile.TemporaryDirectory() as folder:
                print(row(Path(folder), name, replicas, each), flush=True)


if __name__ == "__main__":
    main()
