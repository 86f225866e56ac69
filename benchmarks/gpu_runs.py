"""Runs one tool for one row of `gpu.py`, and ends it in time."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import summary, trl_command, trl_result
from shardwise.hardware.machine import cores
from shardwise.run.metrics import read_metrics, step_lines
from tests.processes import REPOSITORY, kill_tree, started

LEAST_SECONDS = 30  # no run gets through its steps in less


class FailedError(Exception):
    def __init__(self, log):
        self.output = log.read_text(errors="replace")
        lines = self.output.strip().splitlines() or ["no output"]
        causes = [line for line in lines if "Error:" in line and "ChildFailedError" not in line]
        super().__init__(f"{(causes or lines)[-1].strip()[:500]} (the log is {log})")


class OutOfTimeError(Exception):
    pass


def run_shardwise(folder, settings, steps, untimed, deadline):
    """The run is planned as a long one, and killed after `steps`, so it never saves."""
    run = folder / "run"

    def lines():
        return step_lines(read_metrics(run / "metrics.jsonl"))[:steps]

    command = [sys.executable, "-m", "benchmarks.shardwise_side", "train", *settings, f"run.dir={run}"]
    wall = _run(command, folder / "shardwise.log", deadline, lambda: len(lines()) == steps)
    launches = json.loads((run / "run.json").read_text())["launches"]
    output = (folder / "shardwise.log").read_text(errors="replace").splitlines()
    warnings = [line for line in output if line.lower().startswith("warning")]
    return summary(lines(), untimed) | {"wall": wall, "launch": launches[-1], "warnings": warnings}


def run_trl(folder, job, candidates, untimed, deadline):
    """With the first of `candidates` that fits in memory."""
    # Its Trainer refuses to see several GPUs, and torchrun would leave the offloaded optimizer one thread.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env = {"CUDA_VISIBLE_DEVICES": first, "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(cores()))}
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        env["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # as Shardwise has it
    for candidate in candidates:
        try:
            command = trl_command(folder, job | candidate)
            wall = _run(command, folder / "trl.log", deadline, lambda: _has_result(folder), env)
            break
        except FailedError as error:
            if "out of memory" not in error.output or candidate is candidates[-1]:
                raise
            print(f"  TRL ran out of memory with {candidate}.", flush=True)
    result = trl_result(folder)
    tokens = sum(len(row["input_ids"]) for row in job["rows"][untimed * job["batch"] :])
    return result | {"wall": wall, "speed": tokens / sum(result["seconds"][untimed:])}


def building_cpu_adam(folder):
    """TRL's offload compiles its optimizer, which takes a minute or more. So that goes on beside the earlier rows."""
    for lock in folder.glob("**/lock"):  # left by a build that was killed; torch would wait for ever
        lock.unlink()
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    program = "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()"
    # If it fails here, it fails again in TRL's run, which is reported.
    return started([sys.executable, "-c", program], stdout=subprocess.DEVNULL, env=_environment())


def _environment():
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # DeepSpeed calls ninja
    return os.environ | {"PATH": programs, "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}


def _has_result(folder):
    with suppress(OSError, ValueError):  # not there, or half written
        return bool(trl_result(folder))
    return False


def _run(command, log, deadline, is_done, env=None):
    """Returns the seconds until it was done. Its processes have given their memory back by then."""
    begun = time.monotonic()
    if begun + LEAST_SECONDS > deadline:
        raise OutOfTimeError
    env = _environment() | (env or {})
    with log.open("w") as output, started(command, stdout=output, env=env, cwd=REPOSITORY) as process:
        while process.poll() is None and not is_done() and time.monotonic() < deadline:
            time.sleep(0.1)
        wall, has_ended = time.monotonic() - begun, process.poll() is not None
        if not has_ended:
            children = psutil.Process(process.pid).children(recursive=True)
            kill_tree(process.pid)
            _wait_for(children)
    if not is_done():
        raise FailedError(log) if has_ended else OutOfTimeError
    return wall


def _wait_for(processes):
    """An orphan may never be reaped. Its threads go last, after its memory."""
    deadline = time.monotonic() + 30
    for process in processes:
        with suppress(psutil.Error):
            while time.monotonic() < deadline and (process.status(), process.num_threads()) != ("zombie", 1):
                time.sleep(0.05)
