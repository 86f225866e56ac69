"""Time of `shardwise sweep --dry-run` for many trials, beside that of `shardwise train --dry-run` for one.

    python benchmarks/sweep_dry_run.py --trials 500

Each is a fresh process, on a preset's shape with ready-token rows whose tokens are cached beforehand. A dry run reads
only the weights' header, so the model is its config.json and a sparse file. CPU time is given beside the wall clock,
since it depends less on other work.
"""

import argparse
import json
import math
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shardwise.stored.describe import architecture_from, preset_settings


def write_inputs(folder):
    shape = preset_settings()["smollm2_135m"]
    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text(json.dumps(shape))
    header, end = {}, 0
    for name, sizes in architecture_from(shape, "model").parameter_shapes.items():
        start, end = end, end + 2 * math.prod(sizes)
        header[name] = {"dtype": "BF16", "shape": sizes, "data_offsets": [start, end]}
    with (folder / "model" / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    generator = random.Random(0)
    rows = ([generator.randrange(3, 1000) for _ in range(generator.randint(20, 400))] for _ in range(2000))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row, "labels": row}) + "\n" for row in rows))


def measure(folder, *arguments):
    def cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    settings = ["model=./model", "data.path=rows.jsonl", "hardware=h100_80gb", "--dry-run"]
    command = [sys.executable, "-m", "shardwise", *arguments, *settings]
    env = os.environ | {"SHARDWISE_CACHE": str(folder / "cache")}
    wall, cpu = time.perf_counter(), cpu_seconds()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - wall, cpu_seconds() - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trials = parser.parse_args().trials
    search = ["optim.lr=tag(log,interval(1e-6,1e-3))", "train.batch_size=16,32,64", "train.seed=0,1,2"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder)
        measure(folder, "train", "run.dir=warm")
        one = measure(folder, "train", "run.dir=one")
        many = measure(folder, "sweep", "run.dir=many", f"sweep.trials={trials}", *search)
        assert len(list(folder.glob("many/*/launch/run.sh"))) == trials
    print(f"one run:    {one[0]:.1f} s, {one[1]:.1f} s of CPU")
    print(f"{trials} trials: {many[0]:.1f} s, {many[1]:.1f} s of CPU, {many[1] / one[1]:.1f} times that of one run")
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
