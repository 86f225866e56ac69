"""No torch. It notes how it was started, and then does what the environment's `ACT` says."""

import json
import os
import signal
import sys
import time
from pathlib import Path

VARIABLES = ("HF_HUB_OFFLINE", "TOKENIZERS_PARALLELISM", "SHARDWISE_LOCK", "WORLD_SIZE", "PWD", "SLURMD_NODENAME")

rank, act, folder = os.environ["RANK"], os.environ.get("ACT", ""), Path(os.environ["SHARDWISE_RUN_DIR"])
saved = folder / f"saved-{rank}"


def save(*_):
    saved.touch()
    sys.exit(0)


if act in ("save", "ignore"):
    signal.signal(signal.SIGTERM, save if act == "save" else signal.SIG_IGN)
seen = {"argv": sys.argv, "cwd": str(Path.cwd()), "path": sys.path, "name": __name__, "pid": os.getpid()}
seen["env"] = {name: os.environ.get(name) for name in VARIABLES}
with (folder / f"starts-{rank}.jsonl").open("a") as file:
    file.write(json.dumps(seen) + "\n")
print(f"rank {rank} has started")
if act == "raise" and rank == "1":
    raise ValueError("CUDA out of memory, as a test")
if act and not saved.exists():
    time.sleep(300)
