"""Shardwise's DPO and TRL's DPOTrainer, in turn, on the same pairs: SmolLM2-135M-Instruct in full, fp32, on the CPU.

    python -m benchmarks.preferences PAIRS.jsonl [--workloads file prompt] [--pairs 3] [--tune]

`file` is the file's first pairs that are not too long. `prompt` cuts pairs so that each prompt is three times its mean
reply. A run is one epoch. Its first step has the longest pairs and is not timed, and the others are timed with their
share of the reference pass.
`--tune` instead times TRL's candidate settings; TRL_BEST is the fastest of them.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.common import AS_TRL, describe_machine, summary, train, trl_job
from benchmarks.side_by_side import HEADING, WITHOUT_ONEDNN, compare, run_other
from shardwise.config import compose
from shardwise.data.prepare import prepare
from shardwise.data.store import NO_LABEL
from shardwise.stored import hub

BATCH, MOST_TOKENS = 4, 768  # pairs in a step; tokens of a prompt and both its replies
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


def length(row):
    return sum(map(len, row.values()))


WORKLOADS = {"file": lambda rows: rows, "prompt": with_long_prompts}


class Workload:
    def __init__(self, rows, steps, folder):
        rows = [row for row in rows if length(row) <= MOST_TOKENS][: BATCH * (steps + 1)]
        if len(rows) < BATCH * (steps + 1):
            sys.exit(f"Only {len(rows)} pairs fit this workload. Give more, or fewer --steps.")
        batches = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
        rows = [row for batch in sorted(batches, key=lambda batch: -sum(map(length, batch))) for row in batch]
        (data := folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.settings = ["objective=dpo", f"data.path={data}", f"train.batch_size={BATCH}", "train.epochs=1"]
        self.settings += ["hardware=cpu", *AS_TRL]
        config, self.folder, self.pairs = compose(None, self.settings), folder, len(rows) - BATCH
        self.timed_share = sum(map(length, rows[BATCH:])) / sum(map(length, rows))
        self.job = trl_job(config, hub.weights_folder(config.model), rows, len(batches))

    def shardwise(self):
        scratch = self.folder / "shardwise"  # with a cache that has no reference yet
        lines = train(scratch / "run", *self.settings, env=WITHOUT_ONEDNN | {"SHARDWISE_CACHE": str(scratch / "cache")})
        shutil.rmtree(scratch)
        return self._timed(summary(lines, untimed=1), lines[0]["reference_seconds"])

    def trl(self, settings=TRL_BEST):
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:  # TRL too would keep its reference
            (job := Path(scratch) / "job.json").write_text(json.dumps(self.job | settings))
            result = run_other([sys.executable, "-m", "benchmarks.trl_dpo_side", job], job.with_name("trl.json"))
        return self._timed(result, result["reference_seconds"])

    def _timed(self, result, reference_seconds):
        return result | {"speed": self.pairs / (sum(result["seconds"][1:]) + self.timed_share * reference_seconds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="preference pairs, in any layout")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=3, help="of runs")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each run")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    rows = list(token_pairs(arguments.data))
    print(describe_machine(), "" if arguments.tune else HEADING.format("Pairs/s"), sep="\n")
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            workload = Workload(WORKLOADS[name](rows), arguments.steps, Path(folder))
            if arguments.tune:
                for settings in TRL_CANDIDATES:
                    result = workload.trl(settings)
                    print(name, settings, f"{result['speed']:.3f} pairs/s, {result['peak']:.1f} GiB", flush=True)
            else:
                compare(name, {"Shardwise": workload.shardwise, "TRL": workload.trl}, arguments.pairs)


if __name__ == "__main__":
    main()
