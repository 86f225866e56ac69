"""Shardwise's DPO and TRL's DPOTrainer, in turn, on the same pairs: SmolLM2-135M-Instruct in full, fp32, on the CPU.

    python -m benchmarks.preferences PAIRS.jsonl [--workloads file prompt] [--pairs N] [--tune]

`file` is the pairs as they are. `prompt` cuts them so that each prompt is three times its mean reply. Both run for two
epochs. All steps and the reference pass are timed; loading and saving are not. Shardwise is without the
tuning for one kind of CPU, and TRL gets the allocator's settings that run.sh has.
`--tune` instead times TRL's candidate settings; TRL_BEST is the fastest of them.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.common import AS_TRL, describe_machine, loss_gap, train, trl_job, trl_result
from shardwise.assets import asset_folder
from shardwise.config import compose
from shardwise.data.prepare import prepare
from shardwise.data.steps import Steps
from shardwise.data.store import NO_LABEL
from shardwise.stored import hub

EPOCHS = 2
# With short pairs, the default would buy a little speed with more memory than TRL takes.
WORKLOADS = {"file": [], "prompt": ["compute.micro_tokens=768"]}
TRL_BEST = {"micro_batch": 1, "precompute": True}
TRL_CANDIDATES = [TRL_BEST, TRL_BEST | {"micro_batch": 2}, TRL_BEST | {"precompute": False}]


def token_pairs(path):
    store = prepare(compose(None, ["objective=dpo", f"data.path={path}"])).tokens.train
    for chosen, rejected in map(store.__getitem__, range(len(store))):
        asked = int((chosen.labels != NO_LABEL).argmax())
        parts = chosen.tokens[:asked], chosen.tokens[asked:], rejected.tokens[asked:]
        yield dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), (part.tolist() for part in parts), strict=True))


def with_long_prompts(rows):
    """A quarter of each reply, after the prompt's end. Pairs whose prompt is too short for that are left out."""
    for row in rows:
        chosen, rejected = (row[side][: len(row[side]) // 4 + 1] for side in ("chosen_ids", "rejected_ids"))
        if len(row["prompt_ids"]) >= (wanted := 3 * (len(chosen) + len(rejected)) // 2) and chosen != rejected:
            yield {"prompt_ids": row["prompt_ids"][-wanted:], "chosen_ids": chosen, "rejected_ids": rejected}


class Workload:
    def __init__(self, rows, folder):
        (data := folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.settings = ["objective=dpo", f"data.path={data}", f"train.epochs={EPOCHS}", "hardware=cpu", *AS_TRL]
        config, self.folder, self.pairs = compose(None, self.settings), folder, EPOCHS * len(rows)
        self.job = trl_job(config, hub.weights_folder(config.model), rows, Steps(len(rows), config.train).total)

    def shardwise(self, settings):
        own = {"SHARDWISE_ONEDNN": "0", "SHARDWISE_CACHE": str(self.folder / "cache")}  # which has no reference yet
        lines = train(self.folder / "run", *self.settings, *settings, env=own, timeout=7200)
        seconds = sum(line["seconds"] + line.get("reference_seconds", 0) for line in lines)
        losses = [line["loss"] for line in lines]
        return {"speed": self.pairs / seconds, "losses": losses, "peak": lines[-1]["peak_memory_gib"]}

    def trl(self, settings):
        (job := self.folder / "job.json").write_text(json.dumps(self.job | settings))
        script = (asset_folder("launch") / "run.sh.j2").read_text()
        allocator = dict(re.findall(r"\b(MALLOC_\w+|GLIBC_TUNABLES)=([\w.:=]+)", script))
        env = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))), "HF_DATASETS_CACHE": str(self.folder)} | allocator
        command = [sys.executable, "-m", "benchmarks.trl_dpo_side", job]
        if (
            done := subprocess.run(command, capture_output=True, text=True, timeout=7200, env=os.environ | env)
        ).returncode:
            sys.exit(done.stderr)
        result = trl_result(self.folder)
        return result | {"speed": self.pairs / sum(result["seconds"])}


def compare(name, workload):
    ours, trl = workload.shardwise(WORKLOADS[name]), workload.trl(TRL_BEST)
    if not (gap := loss_gap(ours, trl)) <= 1e-3:
        sys.exit(f"The losses differ by {gap}: {ours} {trl}")
    print(
        f"| {name} | {workload.pairs // EPOCHS} | {ours['speed']:.3f} | {trl['speed']:.3f} "
        f"| {ours['speed'] / trl['speed']:.2f} | {ours['peak']:.1f} | {trl['peak']:.1f} | {gap:.0e} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="preference pairs, in any layout")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, help="at most this many of each workload")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    rows = list(token_pairs(arguments.data))
    workloads = {"file": rows, "prompt": list(with_long_prompts(rows))}
    print(describe_machine())
    if not arguments.tune:
        print("| Workload | Pairs | Shardwise pairs/s | TRL pairs/s | Ratio | GiB | TRL GiB | Loss gap |")
    for name, settings in product(arguments.workloads, TRL_CANDIDATES if arguments.tune else [None]):
        with tempfile.TemporaryDirectory() as folder:
            workload = Workload(workloads[name][: arguments.pairs], Path(folder))
            if settings:
                result = workload.trl(settings)
                print(name, settings, f"{result['speed']:.3f} pairs/s, {result['peak']:.1f} GiB", flush=True)
            else:
                compare(name, workload)


if __name__ == "__main__":
    main()
