"""Starting real processes, always with a timeout, and leaving none behind."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests import warm

REPOSITORY = Path(__file__).parents[1]
_FAULTS_PATH = [str(REPOSITORY / "tests/faults"), *filter(None, [os.environ.get("PYTHONPATH")])]
WITH_FAULTS = f"cluster.env.PYTHONPATH={os.pathsep.join(_FAULTS_PATH)}"
SHARDWISE = str(Path(sys.executable).with_name("shardwise"))


def kill_tree(pid):
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def started(command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process.pid)


def run(command, timeout=300, **options):
    """Standard output and error come back together, in `stdout`."""
    with started(command, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def command_line(*arguments, cold=False, env=None):
    """Of `shardwise`. A `cold` one is the installed command, and imports everything as a user's does."""
    python = sys.executable if cold else warm.python(env)
    return [SHARDWISE, *arguments] if python == sys.executable else [python, "-P", "-m", "shardwise", *arguments]


def shardwise(*arguments, expect=0, cold=False, **options):
    result = run(command_line(*arguments, cold=cold, env=options.get("env")), **options)
    assert result.returncode == expect, result.stdout
    assert expect != 2 or "Traceback" not in result.stdout, result.stdout
    return result.stdout


def run_module(module, *arguments, timeout=300, env=None):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | (env or {})
    return run([warm.python(env), "-m", module, *arguments], timeout, env=env, cwd=REPOSITORY)


def run_ranks(ranks, module_and_arguments, on_gpu=False, timeout=800):
    env = {"OMP_NUM_THREADS": "1"} | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"})
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return run_module("torch.distributed.run", *options, "-m", *module_and_arguments, timeout=timeout, env=env)


def wait_until(condition, timeout=400, pause=0.02):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value
