"""Kills a chain of two stages and its tokenising at seeded random moments, on the SLURM sandbox, which needs root.

python -m benchmarks.soak_chain [--kills 20] [--seed 0]

After each kill it does what a user would: it repeats both commands.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

from benchmarks.common import SHARDWISE, train
from benchmarks.soak import same_run
from shardwise.commands.status import status
from shardwise.run.folder import RunFolder
from tests.launchers.sandbox import running_sandbox
from tests.processes import WITH_FAULTS, run, started, wait_until
from tests.runs.project import steps_of
from tests.tiny import save_model, save_rows, token_rows

COMMON = ["hardware=cpu", "data.max_length=64", "optim.lr=1e-3", "checkpoint.every_steps=2"]
FIRST = [*COMMON, "model=./base", "data.path=corpus.jsonl", "train.tokens=8K"]
SECOND = [*COMMON, "method=lora", "data.path=rows.jsonl", "train.steps=16"]
ON_SLURM = [WITH_FAULTS, "cluster.login_data_mib=1"]
COMMANDS = [
    [*SHARDWISE, "submit", *FIRST, *ON_SLURM, "run.dir=first"],
    [*SHARDWISE, "submit", *SECOND, *ON_SLURM, "run.dir=second", "model=first", "--after", "first"],
]
# The script of the job that is hit, and the most seconds after its start; `submit` is the command itself.
TARGETS = [("submit", 4), ("shards", 6), ("tokenise", 3), ("first", 20), ("after", 5), ("second", 20)]


def is_finished(name):
    return RunFolder(Path(name)).exists() and status(name).state == "finished"


def submit_both():
    for command in COMMANDS:
        done = run(command)
        if done.returncode and "is in use by" not in done.stdout:
            print(done.stdout, flush=True)


def running(sandbox):
    """Each running job's id and node, by what it is."""
    jobs = {}
    for line in sandbox.run("squeue", "--noheader", "--states=RUNNING", "--format=%i %N %o").splitlines():
        job, node, script = line.split(maxsplit=2)
        jobs[Path(script).parents[1].name if script.endswith("job.sbatch") else Path(script).stem] = job, node
    return jobs


def kill_once(sandbox, target, seconds, chance):
    """Returns how, or None if the chain is past that target."""
    if target == "submit":
        for command in COMMANDS:
            with started(command):
                time.sleep(chance.uniform(0.5, seconds))
        return "SIGKILL"
    submit_both()
    order = [name for name, _ in TARGETS]
    wait_until(
        lambda: running(sandbox).keys() & set(order[order.index(target) :]) or not sandbox.run("squeue", "--noheader"),
        pause=0.3,
    )
    time.sleep(chance.uniform(0, seconds))
    if not (jobs := running(sandbox)):
        return None
    hit = target if target in jobs else chance.choice(sorted(jobs))
    (job, node), how = jobs[hit], chance.choice(["scancel", "SIGKILL", "node off"])
    if how == "node off":
        sandbox.control("power-off", node)
        sandbox.control("power-on", node)
    else:
        run(["scancel", *["--full", "--signal=KILL"] * (how == "SIGKILL"), job])
    time.sleep(3)
    return f"{how} in {hit}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, kills = random.Random(arguments.seed), Counter()
    with tempfile.TemporaryDirectory() as folder, chdir(folder), running_sandbox() as sandbox:
        os.environ.update(SHARDWISE_CACHE=f"{folder}/cache", SHARDWISE_SHARD_BYTES=str(2**20), OMP_NUM_THREADS="1")
        save_model(Path("base"))
        save_rows(Path("corpus.jsonl"), token_rows(600_000))
        save_rows(Path("rows.jsonl"), token_rows(40, seed=1))
        for name in ("first", "second"):
            Path(name).mkdir()
            Path(name, "slow").touch()  # so that kills also fall between a run's steps
        for number in range(arguments.kills):
            target, seconds = TARGETS[number * len(TARGETS) // arguments.kills]
            if how := kill_once(sandbox, target, seconds, chance):
                kills[how] += 1
                print(how, flush=True)
        for _ in range(3):
            sandbox.wait_until_empty()
            submit_both()
        sandbox.wait_until_empty()
        if not (is_finished("first") and is_finished("second")):
            sys.exit(run([*SHARDWISE, "list", "."]).stdout)

        apart = {"SHARDWISE_CACHE": f"{folder}/other-cache", "SHARDWISE_SHARD_BYTES": str(2**30)}
        unbroken = train("one", *FIRST, env=apart) + train("two", *SECOND, "model=one", env=apart)
        killed = steps_of(Path("first")) + steps_of(Path("second"))
        print(f"{kills.total()} kills: {dict(kills)}.")
        is_same = same_run(killed, unbroken, [(Path("second/model"), Path("two/model"))])
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
