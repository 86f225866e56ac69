"""From the command to the end of step 1: `shardwise train` and a plain SFTTrainer script, in turn, in fp32 on the CPU.

    python -m benchmarks.first_step GSM8K.jsonl [--pairs 3] [--batch 8] [KEY=VALUE ...]

Both take the same first step. One pair is not timed: it fills the caches of both tools, and the operating system's.
Neither asks the Hub. Shardwise's every run is a new one, in a new folder. Each is killed once it has shown step 1.
"""

import argparse
import json
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import AS_TRL, SHARDWISE, describe_machine
from shardwise.config import compose
from shardwise.data.prepare import prepare
from shardwise.launchers.local import ProcessTree
from shardwise.run.metrics import read_metrics, step_lines
from shardwise.stored import hub


def seconds_until_step(command, log):
    """Returns them with the rest of the line that shows the step."""
    log.unlink(missing_ok=True)
    started, processes = time.perf_counter(), ProcessTree(command, log, {"HF_HUB_OFFLINE": "1"})
    try:
        while not (shown := re.search(r"^step (.*)\n", log.read_text(), re.MULTILINE)):
            if processes.root.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.02)
        return time.perf_counter() - started, shown[1]
    finally:
        processes.end()


def shardwise(settings, folder):
    total, _ = seconds_until_step([*SHARDWISE, "train", *settings, f"run.dir={folder / 'run'}"], folder / "log")
    step = step_lines(read_metrics(folder / "run" / "metrics.jsonl"))[0]
    shutil.rmtree(folder / "run")
    return {"total": total, "before": total - step["seconds"], "loss": step["loss"]}


def trl(config, folder):
    arguments = [config.model.name, folder / "tokens.jsonl", str(config.train.batch_size), folder / "trl"]
    script = Path(__file__).with_name("trl_plain.py")
    total, line = seconds_until_step([sys.executable, "-P", script, *arguments], folder / "log")
    step = json.loads(line)
    return {"total": total, "before": total - step["seconds"], "loss": step["loss"]}


def write_tokens(config, path):
    store = prepare(config).tokens.train
    rows = ({"input_ids": s.tokens.tolist(), "labels": s.labels.tolist()} for s in store.sequences(range(len(store))))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("settings", nargs="*", help="for Shardwise; TRL follows model.name")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8)
    arguments = parser.parse_intermixed_args()
    settings = [f"data.path={arguments.gsm8k.resolve()}", f"train.batch_size={arguments.batch}", "hardware=cpu"]
    settings += [*AS_TRL, *arguments.settings]
    config = compose(None, settings)
    hub.weights_folder(config.model)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as name:
        write_tokens(config, (folder := Path(name)) / "tokens.jsonl")
        pairs = [(shardwise(settings, folder), trl(config, folder)) for _ in range(arguments.pairs + 1)][1:]
    if not all(abs(ours["loss"] - theirs["loss"]) <= 1e-3 for ours, theirs in pairs):
        sys.exit(f"The losses differ: {pairs}")
    print("| From the command to | Shardwise, s | TRL, s | Ratio |")
    for key, until in (("before", "the start of step 1"), ("total", "the end of step 1")):
        ours, theirs = ([pair[side][key] for pair in pairs] for side in (0, 1))
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        print(f"| {until} | {spread(ours)} | {spread(theirs)} | {spread(ratios)} |")


if __name__ == "__main__":
    main()
