"""Kills one DPO run in every part of its life, on another layout each time, and compares it with an unbroken run.

python -m benchmarks.soak [--kills 20] [--seed 0]

Kills are aimed by what the run's folder shows and not by the clock, so they spread alike on a busy machine.
"""

import argparse
import itertools
import math
import os
import random
import sys
import tempfile
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from benchmarks.common import SHARDWISE, train
from shardwise.run.folder import RunFolder
from shardwise.run.metrics import last_lines, read_evaluations
from tests.processes import started, wait_until
from tests.tiny import VOCAB, save_model, save_rows

LAYOUTS = ["ddp 1", "zero2 1", "fsdp_full_shard 2", "ddp 2", "zero3 2"]
STEPS, EVALUATE_EVERY = 120, 6
SETTINGS = [
    *("model=./base", "objective=dpo", "data.path=train.jsonl", "data.eval_path=eval.jsonl", "hardware=cpu"),
    *(f"train.steps={STEPS}", "train.batch_size=8", "optim.lr=2e-3", "compute.micro_tokens=128"),
    *(f"eval.every_steps={EVALUATE_EVERY}", "objective.beta=1"),
]
START, REFERENCE, STEP, EVALUATION = "start-up", "the reference pass", "a step", "an evaluation"
SAVE, BEST, EXPORT = "a save", "writing best/", "the final export"
DRAFTS = {SAVE: "checkpoints/.partial-[0-9s]*", BEST: ".*best-*", EXPORT: ".model.partial*"}


def pairs(count, chance):
    """Low tokens are mostly preferred. The model learns that and then the exceptions, so its best step is no end."""

    def drawn(first, last):
        return chance.choices(range(first, last), k=chance.choice([2, 5, 12]))

    for _ in range(count):
        sides = [drawn(3, VOCAB // 2), drawn(VOCAB // 2, VOCAB)][:: 1 if chance.random() < 0.8 else -1]
        yield {"prompt_ids": drawn(3, VOCAB), "chosen_ids": sides[0], "rejected_ids": sides[1]}


def aims(count, evaluations):
    """Each is a place, and the step from which to look for it."""
    first = [(START, 0), (REFERENCE, 0), (REFERENCE, 0), (EVALUATION, 0)]
    last = [(SAVE, STEPS), (EVALUATION, STEPS), (EXPORT, STEPS), (EXPORT, STEPS)]
    losses = [line["eval_loss"] for line in evaluations]
    gains = [line["step"] for index, line in enumerate(evaluations) if index and losses[index] < min(losses[:index])]
    between, number = [], count - len(first) - len(last)
    for index, place in zip(range(number), itertools.cycle([BEST, STEP, SAVE, EVALUATION, STEP, BEST, START])):
        step = (index + 1) * (STEPS - 2 * EVALUATE_EVERY) // number
        between.append((place, min(gains, key=lambda gain: abs(gain - step)) if place == BEST else step))
    return first + sorted(between, key=lambda aim: aim[1]) + last


def progress(run):
    """The last step that was made, and what the run is doing after it. It writes files while it trains."""
    line = next(iter(last_lines(run.metrics_file, 1)), {"step": 0})
    places = [place for place, pattern in DRAFTS.items() if any(run.path.glob(pattern))]
    if len(line) == 1 and run.reference_pieces() < RunFolder(Path("unbroken")).reference_pieces():
        places.append(REFERENCE)
    elif line["step"] % EVALUATE_EVERY == 0 and "eval_loss" not in line:
        places.append(EVALUATION)
    elif line["step"] < STEPS:
        places.append(STEP)
    return line["step"], places


def signal_all(processes, how):
    for process in processes:
        with suppress(psutil.Error):
            how(process)


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_once(run, place, step, layout, chance):
    """Returns where the kill fell: the processes are frozen while that is read."""

    def launches():
        return run.state().launches if run.exists() else []

    def wait_for(condition, pause=0.02):
        wait_until(lambda: condition() or command.poll() is not None, timeout=1200, pause=pause)
        if command.poll() is not None:
            sys.exit(f"The run ended by itself:\n{Path('log').read_text()}")

    def is_there():
        now, places = progress(run)
        if place == REFERENCE and run.reference_pieces() == pieces:
            return False
        return (now >= step and place in places) or now > step + EVALUATE_EVERY  # it may have slipped past

    strategy, devices = layout.split()
    settings = [*SETTINGS, f"strategy={strategy}", f"cluster.devices={devices}", "checkpoint.every_steps=4"]
    earlier, pieces = len(launches()), run.reference_pieces()
    with (
        Path("log").open("w") as log,
        started([*SHARDWISE, "train", *settings, f"run.dir={run.path}"], stdout=log) as command,
    ):
        wait_for((lambda: len(launches()) > earlier) if run.exists() else run.exists)
        everything = [(root := psutil.Process(command.pid)), *root.children(recursive=True)]
        ranks = [] if place in (START, EXPORT) else [each for each in everything if "RANK" in each.environ()]
        if place != START:
            wait_for(lambda: launches()[-1].fast_paths, pause=0.005)  # the model is loaded
            wait_for(is_there, pause=0.001)
        signal_all(reversed(everything), psutil.Process.suspend)
        now, places = progress(run)
        places = places if launches()[earlier:] and launches()[-1].fast_paths else [START]
        victims = [chance.choice(ranks)] if ranks and chance.random() < 0.5 else everything
        signal_all(victims, psutil.Process.kill)
        signal_all(everything, psutil.Process.resume)
        command.wait(600)
    wait_until(lambda: not any(map(is_alive, everything)))
    where = place if place in places else next(iter(places), "the end")
    print(f"{layout:17}  {'all' if victims is everything else 'a rank':6}  after step {now:3}, in {where}", flush=True)
    return where


def weight_gap(killed, unbroken):
    """Between two folders of a model or an adapter."""
    got, expected = (load_file(next(folder.glob("*.safetensors"))) for folder in (killed, unbroken))
    return max(float(abs(got[name] - value).max()) for name, value in expected.items())


def same_run(killed, unbroken, folders):
    """By the lines of their steps, and the weights in pairs of folders. It prints the differences."""
    same_steps = [(s["step"], s["lr"], s["tokens"]) for s in killed] == [
        (s["step"], s["lr"], s["tokens"]) for s in unbroken
    ]
    loss_gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(killed, unbroken, strict=True))
    gaps = {got.name: weight_gap(got, expected) for got, expected in folders}
    weights = ", ".join(f"{name}/ {gap:.1e}" for name, gap in gaps.items())
    print(f"Each step once: {same_steps}. Largest difference: loss {loss_gap:.1e}, {weights}.")
    return same_steps and loss_gap < 1e-5 and all(gap < 1e-4 for gap in gaps.values())


def same_evaluations(killed, unbroken):
    got, expected = (read_evaluations(run.metrics_file) for run in (killed, unbroken))
    same = [(line["step"], list(line)) for line in got] == [(line["step"], list(line)) for line in expected]
    gaps = (abs(a[key] - b[key]) / max(1, abs(b[key])) for a, b in zip(got, expected, strict=True) for key in b)
    gap = max(gaps) if same else math.inf
    best = [step for run in (killed, unbroken) for step in (run.state().best_step, run.best.read().step)]
    print(f"Each of {len(expected)} evaluations once: {same}. Largest difference in any figure: {gap:.1e}.")
    print("best_step in run.json and in best/: {} and {}; unbroken, {} and {}.".format(*best))
    return gap < 1e-5 and len(set(best)) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="at least 8")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        save_model(Path("base"), tie_word_embeddings=True)
        save_rows(Path("train.jsonl"), pairs(160, chance))
        save_rows(Path("eval.jsonl"), pairs(96, chance))
        killed, unbroken = RunFolder(Path("killed")), RunFolder(Path("unbroken"))
        expected = train(unbroken.path, *SETTINGS, env={"SHARDWISE_CACHE": f"{folder}/other-cache"})
        if not 0 < unbroken.state().best_step < STEPS:
            sys.exit("The unbroken run is best at one of its ends, so best/ would prove little. Choose another --seed.")
        os.environ["SHARDWISE_CACHE"] = f"{folder}/cache"  # or the reference would be copied, and not computed
        layouts = itertools.cycle(chance.sample(LAYOUTS, len(LAYOUTS)))
        planned = aims(arguments.kills, read_evaluations(unbroken.metrics_file))
        places = Counter(kill_once(killed, place, step, next(layouts), chance) for place, step in planned)
        print(f"{places.total()} kills: {dict(places)}.")

        folders = [(killed.model, unbroken.model), (killed.path / "best", unbroken.path / "best")]
        checks = [same_run(train(killed.path, *SETTINGS), expected, folders), same_evaluations(killed, unbroken)]
        left = [str(path) for path in killed.path.rglob(".*") if "partial" in path.name or "best" in path.name]
        print(f"Half-written files that are left: {left or 'none'}.")
    sys.exit(not all(checks) or bool(left))


if __name__ == "__main__":
    main()
