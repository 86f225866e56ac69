"""How long training stands still for a background save, beside a blocking one, in the same processes.

torchrun --standalone --nproc-per-node=2 -m benchmarks.checkpoint_pause strategy=fsdp_full_shard
"""

import os
import statistics
import sys
import tempfile
import time

from shardwise.checkpoint.writer import CheckpointWriter
from shardwise.commands.pipeline import Pipeline
from shardwise.commands.write import write_run
from shardwise.config import compose
from shardwise.engines.ranks import Ranks
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock
from shardwise.worker.loading import load_trainer

SAVES = 3


def measure(run, ranks, folder, lock):
    trainer = load_trainer(run.config, ranks, folder, run.inputs.weights, run.inputs.tokens, None)
    trainer.step(1)
    writer, pauses = CheckpointWriter(trainer.engine, folder, lock), {False: [], True: []}
    for number, background in enumerate([True] + [False, True] * SAVES, 1):
        ranks.maximum(0)
        started = time.perf_counter()
        writer.save(number, background)
        pauses[background] += ranks.maximum(time.perf_counter() - started)
        writer.wait()
    first, *later = pauses[True]
    return statistics.median(pauses[False]), first, statistics.median(later)


def main():
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        settings = [f"cluster.devices={os.environ['WORLD_SIZE']}", "checkpoint.keep=1", *sys.argv[1:]]
        run = Pipeline().prepare(compose("demo", [*settings, f"run.dir={scratch}/run"]))
        ranks = Ranks.connect(run.config)
        with write_run(run) as program:  # every rank writes a folder, and all then use the first
            path, token = ranks.gather((run.folder.path, program.record.lock.token))[0]
            blocking, first, later = measure(run, ranks, RunFolder(path), RunLock(path, token))
    if ranks.is_main:
        print(f"Blocking {blocking:.2f} s. Background {later:.2f} s ({later / blocking:.0%}); the first {first:.2f} s.")


if __name__ == "__main__":
    main()
