"""Shardwise and TRL in turn on one GPU, on the same tokens and a model of Llama 3.1 8B's shape with random weights.

    python -m benchmarks.gpu [--rows lora qlora ...] [--minutes 9.5] [key=value ...]
    python -m benchmarks.gpu --preset tiny --length 64 hardware=cpu optim.lr=1e-3      # a rehearsal without a GPU

Rows run in the order given. One that fails, or finds no time left, is reported, and the others go on.
The exit status is 1 if a run failed or the two tools' losses differ.
"""

import argparse
import json
import os
import shlex
import shutil
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import gpu_report
from benchmarks.common import AS_TRL, describe_machine, trl_job
from benchmarks.gpu_runs import FailedError, OutOfTimeError, building_cpu_adam, run_shardwise, run_trl
from benchmarks.synthetic import preset_shape, random_model, random_rows
from shardwise.assets import cache_folder
from shardwise.config import compose
from shardwise.errors import UserError
from shardwise.hardware import machine
from shardwise.planner.resolve import rank
from shardwise.units import GIB
from tests.tiny import save_rows

PRESET, LENGTH, BATCH = "llama3_8b", 4096, 4
PLANNED_STEPS = 10_000  # long enough for `compute.compile=auto`
PROMPT_SHARE = 0.75
RAM_SHARE = 0.75  # the most that offloaded state is planned to fill: beyond the RAM, the kernel kills at random


@dataclass(frozen=True)
class Row:
    method: str
    prompt: bool = False
    settings: tuple[str, ...] = ()  # Shardwise's alone

    @property
    def offload(self):
        return self.method == "full"

    @property
    def steps(self):
        """Untimed and timed. An offloaded step is several times as long."""
        return (1, 2) if self.offload else (2, 4)

    @property
    def trl_candidates(self):
        """Fastest first. Under offload each micro-batch sends its gradients to the host, so there is only one."""
        tried = [(BATCH, False), (BATCH, True)] if self.offload else [(2, False), (1, False), (1, True)]
        return [{"micro_batch": size, "checkpointing": checkpointing} for size, checkpointing in tried]


ROWS = {
    "lora": Row("lora"),
    "lora-eager": Row("lora", settings=("compute.compile=false",)),
    "lora-prompt": Row("lora", prompt=True),
    "qlora": Row("qlora"),
    "full": Row("full"),
    "qlora-prompt": Row("qlora", prompt=True),
    "full-prompt": Row("full", prompt=True),
}


class Benchmark:
    def __init__(self, arguments, on_gpu, deadline):
        self.arguments, self.on_gpu, self.deadline = arguments, on_gpu, deadline
        self.shape = preset_shape(arguments.preset) | {"max_position_embeddings": arguments.length}
        self.folder = Path(tempfile.mkdtemp(prefix="runs-", dir=arguments.folder))
        self.ours, self.trl = {}, {}  # by row; and by method and data, since TRL need not repeat itself
        self.failed, self.late = [], []

    def model(self, layers):
        folder, store = self.folder / f"model-{layers}", self.arguments.folder / f"{self.arguments.preset}-weights"
        return folder if folder.exists() else random_model(self.shape | {"num_hidden_layers": layers}, folder, store)

    def settings(self, row, layers):
        settings = [f"model={self.model(layers)}", f"method={row.method}", f"data.max_length={self.arguments.length}"]
        settings += [f"train.batch_size={BATCH}", f"train.steps={PLANNED_STEPS}", "optim.lr=2e-5", *AS_TRL]
        settings += ["cluster.devices=1", "compute.precision=bf16", "checkpoint.every_minutes=null"]
        settings += ["offload=cpu_optimizer"] * row.offload + [*row.settings, *self.arguments.settings]
        return list({setting.partition("=")[0]: setting for setting in settings}.values())  # the last one wins

    def layers_that_fit(self, row):
        """Halved until the offloaded state has room on this machine."""
        layers, room = self.shape["num_hidden_layers"], RAM_SHARE * machine.host_gib()
        while row.offload and layers > 1:
            needed = rank(compose(None, self.settings(row, layers)), None).candidates[0].memory.host / GIB
            if needed <= room:
                break
            say(f"{layers} layers would offload {needed:.0f} GiB, and {room:.0f} are safe. Taking {layers // 2}.")
            layers //= 2
        return layers

    def run(self, name):
        row, length, folder = ROWS[name], self.arguments.length, self.folder / name
        (untimed, timed), prompt = row.steps, int(PROMPT_SHARE * length) * row.prompt
        shared = f", of which the first {prompt:,} are one unlabelled prompt" * row.prompt
        print(f"\n{name}: steps of {BATCH} x {length:,} tokens{shared}", flush=True)
        folder.mkdir()
        steps, layers = untimed + timed, self.layers_that_fit(row)
        rows = random_rows([length] * steps * BATCH, prompt)
        settings = [*self.settings(row, layers), f"data.path={save_rows(folder / 'data.jsonl', rows)}"]

        if ours := self.attempt(name, "Shardwise", run_shardwise, folder, settings, steps, untimed):
            self.ours[name] = ours
            say(*gpu_report.describe_shardwise(ours, untimed))
        if (row.method, row.prompt) not in self.trl:
            config = compose(None, settings)
            job = trl_job(config, self.model(layers), rows, steps)
            job |= {"gpu": self.on_gpu, "bf16": config.compute.precision != "fp32", "offload": row.offload}
            candidates = [candidate | self.arguments.trl for candidate in row.trl_candidates]
            if trl := self.attempt(name, "TRL", run_trl, folder, job, candidates, untimed):
                say(*gpu_report.describe_trl(trl, untimed))
            self.trl[row.method, row.prompt] = trl
        if ours and (trl := self.trl[row.method, row.prompt]):
            say(*gpu_report.describe_both(ours, trl))
            self.failed += [name] * (not gpu_report.losses_agree(ours, trl))

    def attempt(self, name, tool, run, *arguments):
        try:
            return run(*arguments, self.deadline)
        except FailedError as error:
            say(f"{tool} FAILED: {error}")
            self.failed.append(name)
        except OutOfTimeError:
            say(f"{tool} had no time left.")
            self.late.append(name)
        return None


def say(*lines):
    print("\n".join(f"  {line}" for line in lines), flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--minutes", type=float, default=9.5, help="whatever is still running then is ended")
    parser.add_argument("--folder", type=Path, default=cache_folder() / "benchmark", help="keeps the weights (16 GB)")
    parser.add_argument("--preset", default=PRESET, help="a model preset, or tiny")
    parser.add_argument("--length", type=int, default=LENGTH, help="tokens in an example")
    parser.add_argument("--trl", type=json.loads, default={}, help="TRL's settings, such as '{\"micro_batch\": 4}'")
    # Taken out first, or --rows would swallow them.
    settings = [word for word in sys.argv[1:] if "=" in word and word[0].isalpha()]
    arguments = parser.parse_args([word for word in sys.argv[1:] if word not in settings])
    arguments.settings, arguments.folder = settings, arguments.folder.absolute()
    return arguments


def main():
    begun = time.monotonic() - (time.time() - psutil.Process().create_time())  # the imports count too
    arguments = parse_arguments()
    on_gpu = not compose(None, arguments.settings).hardware.is_cpu
    if on_gpu and not machine.gpus():
        sys.exit("No GPU was found. To try the script itself, add --preset tiny --length 64 hardware=cpu.")
    card = machine.gpus()[0].name if on_gpu else "No GPU"
    print(f"{card}; {describe_machine()}, {machine.host_gib():.0f} GiB\n{gpu_report.versions()}", flush=True)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    # Later rows reuse what earlier ones compiled.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(arguments.folder / "compiled"))
    benchmark = Benchmark(arguments, on_gpu, begun + 60 * arguments.minutes)
    offloads = any(ROWS[name].offload for name in arguments.rows)
    with building_cpu_adam(arguments.folder / "ops") if offloads else nullcontext():
        benchmark.model(benchmark.shape["num_hidden_layers"])
        print(f"The weights of {arguments.preset} are ready after {time.monotonic() - begun:.0f} s.", flush=True)
        for name in dict.fromkeys(arguments.rows):
            try:
                benchmark.run(name)
            except UserError as error:
                say(f"FAILED: {error}")
                benchmark.failed.append(name)

    they_apply = "H100" in card and (arguments.preset, arguments.length, arguments.settings) == (PRESET, LENGTH, [])
    print(f"\nTargets, for the row lora with {PRESET} at {LENGTH:,} tokens on an H100, with default settings:")
    say(*gpu_report.describe_targets(benchmark.ours.get("lora"), benchmark.trl.get(("lora", False)), they_apply))
    print(f"This took {time.monotonic() - begun:.0f} s.")
    if benchmark.late:
        print(f"For the rows that found no time, repeat it with --rows {shlex.join(dict.fromkeys(benchmark.late))}")
    if benchmark.failed:
        sys.exit(f"Failed: {', '.join(dict.fromkeys(benchmark.failed))}. The runs are in {benchmark.folder}")
    shutil.rmtree(benchmark.folder)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
