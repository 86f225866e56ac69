"""What several benchmarks need."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np

from shardwise.run.metrics import read_metrics, step_lines

SHARDWISE = [sys.executable, "-m", "shardwise"]
AS_TRL = ["train.shuffle=false", "optim.schedule=constant", "optim.warmup_steps=0"]


def train(run, *settings, env=None, timeout=3600):
    """Runs `shardwise train` and returns the lines of its steps."""
    command = [*SHARDWISE, "train", *settings, f"run.dir={run}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=os.environ | (env or {}))
    if done.returncode:
        sys.exit(done.stderr)
    return step_lines(read_metrics(Path(run) / "metrics.jsonl"))


def trl_command(folder, job, ranks=1):
    """Writes the job down. The command leaves its result in `folder`, for `trl_result`."""
    (folder / "job.json").write_text(json.dumps(job))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    is_distributed = ranks > 1 or job.get("offload", False)  # DeepSpeed wants a process group
    return [sys.executable, *torchrun * is_distributed, "-m", "benchmarks.trl_side", folder / "job.json"]


def trl_result(folder):
    return json.loads((folder / "trl.json").read_text())


def trl_job(config, weights, rows, steps):
    """What Shardwise learns under `config`, for `trl_side.py`. The rate is constant, and the rows come in order."""
    return {
        "model": str(weights),
        "method": config.method.model_dump(),
        "rows": rows,
        "batch": config.train.batch_size,
        "steps": steps,
        "lr": config.optim.lr,
    }


def loss_gap(ours, trl):
    """NaN if either side has one."""
    return float(np.abs(np.subtract(ours["losses"], trl["losses"])).max())


def summary(lines, untimed):
    """Of Shardwise's steps."""
    timed = lines[untimed:]
    seconds = sum(line["seconds"] for line in timed)
    return {
        "speed": sum(line["tokens"] for line in timed) / seconds,
        "seconds": [line["seconds"] for line in lines],
        "losses": [line["loss"] for line in lines],
        "peak": lines[-1]["peak_memory_gib"],
        "mfu": sum(line["mfu"] * line["seconds"] for line in timed) / seconds,
    }


def describe_machine():
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    name = models[0].partition(":")[2].strip() if models else platform.machine()
    return f"{name}, {len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}"
