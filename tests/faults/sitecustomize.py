"""On a run's PYTHONPATH, this lets a test slow its ranks or break them.

By a file in the run folder, when a step's line is about to be written: `slow` makes each step last 2 s, `crash` raises,
and `no_memory` aborts once, as a C++ library does after a failed allocation. `gate` holds up rank 1's part of a save.
Each launch also notes, in `steps-found`, how many steps had been made before it went back to its checkpoint.

By variables: STALLS lists `rank:what:step:seconds`, where `what` is `step`, `evaluation` or `save`.
SLOW_RANK is slow in every step, and SLOW_MATMUL in every matrix product.
CASE_FAULTS lists `case:what`, for `doctor --train`.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path


def before_writing_metrics(event, arguments):
    if event != "open" or not str(arguments[0]).endswith("/metrics.jsonl") or "a" not in str(arguments[1]):
        return
    run = Path(arguments[0]).parent
    if (run / "slow").exists():
        time.sleep(2)
    if (run / "crash").exists():
        raise ZeroDivisionError("planted by the test")
    if (run / "no_memory").exists():
        (run / "no_memory").unlink()
        print("  what():  CUDA error: out of memory", file=sys.stderr, flush=True)
        os.abort()


def before_rewinding_metrics(event, arguments):
    if event == "os.rename" and (metrics := Path(arguments[1])).name == "metrics.jsonl":
        with metrics.with_name("steps-found").open("a") as notes:
            print(metrics.read_text().count('"loss"') if metrics.exists() else 0, file=notes)


def before_rank_1_saves_its_last_file(event, arguments):
    if event == "open" and str(arguments[0]).endswith("/exp_avg_sq-00001.safetensors") and "w" in str(arguments[1]):
        if (gate := Path(arguments[0]).parents[2] / "gate").exists():
            gate.write_text("waiting")
        while gate.exists():
            time.sleep(0.05)


sys.addaudithook(before_rank_1_saves_its_last_file)
sys.addaudithook(before_writing_metrics)
sys.addaudithook(before_rewinding_metrics)

if "RANK" in os.environ and "STALLS" in os.environ:
    from shardwise.checkpoint.writer import CheckpointWriter
    from shardwise.engines.base import Engine
    from shardwise.worker.trainer import Trainer

    _stalls = [stall.split(":") for stall in os.environ["STALLS"].split()]
    _step = [0]

    def _stalling(owner, name, what):
        original = getattr(owner, name)

        def stall_here(self, first, *arguments, **options):
            _step[0] = first if what == "step" else _step[0]
            for rank, where, step, seconds in _stalls:
                if (rank, where) == (os.environ["RANK"], what) and int(step) == _step[0]:
                    time.sleep(float(seconds))
            return original(self, first, *arguments, **options)

        setattr(owner, name, stall_here)

    _stalling(Trainer, "step", "step")
    _stalling(Trainer, "scored", "evaluation")
    _stalling(CheckpointWriter, "save", "save")

    # Inside the step's own time, as a slow device would be.
    _passes = Engine.train_step

    def _slow_passes(self, *arguments, **options):
        time.sleep(0.05 * (os.environ.get("SLOW_RANK") == os.environ["RANK"]))
        return _passes(self, *arguments, **options)

    Engine.train_step = _slow_passes

if os.environ.get("RANK", "none") == os.environ.get("SLOW_MATMUL"):
    from torch.nn import functional

    _linear = functional.linear

    def _slow_linear(*arguments):
        time.sleep(0.25)
        return _linear(*arguments)

    functional.linear = _slow_linear

if "RANK" in os.environ and "CASE_FAULTS" in os.environ:
    from shardwise.engines.base import Engine

    _faults = dict(fault.split(":") for fault in os.environ["CASE_FAULTS"].split())
    _train_step = Engine.train_step

    def _wait_for_ever():
        while True:
            time.sleep(1)

    def _raise():
        raise ArithmeticError("an injected fault")

    # On rank 1 alone, so that rank 0 is left inside a collective.
    _BREAKS = {
        "hang": _wait_for_ever,
        "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "segfault": lambda: ctypes.string_at(0),
        "raise": _raise,
    }

    def _faulty_step(self, *arguments):
        what = _faults.get(Path(self.config.run.dir).parent.name, "")
        if what in _BREAKS and os.environ["RANK"] == "1":
            _BREAKS[what]()
        if what == "unreduced":  # DDP's
            self.wrapper = None
        if what.startswith("times"):  # the gradient, and not the loss that is reported
            factor = float(what.removeprefix("times"))
            self.accumulate = lambda batches, scale: type(self).accumulate(self, batches, scale * factor)
        return _train_step(self, *arguments)

    Engine.train_step = _faulty_step
