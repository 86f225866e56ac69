"""Times Shardwise and other tools in turn on one workload, with nothing that is particular to one kind of CPU."""

import json
import os
import re
import statistics
import subprocess
import sys

from benchmarks.common import loss_gap
from shardwise.assets import asset_folder

WITHOUT_ONEDNN = {"SHARDWISE_ONEDNN": "0"}
HEADING = "| Workload | Tool | {} | Shardwise's ratio to it (range) | Of the matmul rate | Peak GiB | Loss gap |"


def run_other(command, result, ranks=1):
    """With the settings of glibc's allocator that our run.sh has. Returns the JSON that it leaves in `result`."""
    script = (asset_folder("launch") / "run.sh.j2").read_text()
    env = dict(re.findall(r"\b(MALLOC_\w+|GLIBC_TUNABLES)=([\w.:=]+)", script))
    env["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks))
    env["HF_DATASETS_CACHE"] = str(result.parent)
    done = subprocess.run(command, capture_output=True, text=True, timeout=7200, env=os.environ | env)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(result.read_text())


def compare(workload, tools, rounds):
    """Prints a row for each tool. The first is Shardwise; each gives its `speed`, `losses` and `peak`."""
    results = {name: [] for name in tools}
    for _ in range(rounds):
        for name, run in tools.items():
            results[name].append(run())
    ours = next(iter(results.values()))
    for name, runs in results.items():
        pairs = list(zip(ours, runs, strict=True))
        if not (gap := max(loss_gap(*pair) for pair in pairs)) <= 1e-3:
            sys.exit(f"The losses differ by {gap}: {pairs}")
        ratios = [one["speed"] / other["speed"] for one, other in pairs]
        shares = [one["mfu"] / ratio for one, ratio in zip(ours, ratios, strict=True)]  # of the same needed arithmetic
        speed, peak = (statistics.median(run[key] for run in runs) for key in ("speed", "peak"))
        cells = workload, name, f"{speed:.3g}", spread(ratios), f"{statistics.median(shares):.0%}", f"{peak:.1f}"
        print("|", " | ".join(cells), f"| {gap:.0e} |", flush=True)


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
