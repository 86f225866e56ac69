"""The runs that the GPU tests look at, each made by the `shardwise` command.

With GPU_REHEARSAL=1 they are tiny and on the CPU, which tries the tests themselves.
"""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from shardwise.hardware.machine import cores, gpus
from shardwise.run.metrics import read_metrics, step_lines
from tests.processes import REPOSITORY, shardwise
from tests.tiny import save_model, save_rows

REHEARSAL = os.environ.get("GPU_REHEARSAL") == "1"
needs_gpu = [] if REHEARSAL else pytest.mark.gpu

STEPS, BATCH = 5, 8
if REHEARSAL:
    SHAPE = {"vocab_size": 512, "initializer_range": 0.15}  # or so narrow a frozen head leaves LoRA little to learn
    LONGEST, MICRO_TOKENS, LORA_LR, FULL_LR = 128, 512, 1e-2, 5e-3
else:  # Llama's heads, and large enough that the tensors dwarf the libraries' workspaces
    SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 128, "num_attention_heads": 8}
    SHAPE |= {"num_hidden_layers": 8, "vocab_size": 16000}
    LONGEST, MICRO_TOKENS, LORA_LR, FULL_LR = 2048, 8192, 3e-4, 1e-5

PROMPT = "What is the capital of France?"
# A long run that is stopped early, as `auto` compiles only those, and only on a GPU.
_LONG = {"train.steps": 1_000_000, "run.stop_after": STEPS, "compute.compile": "true" if REHEARSAL else "auto"}
_LORA, _QLORA = ({"method": method, "optim.lr": LORA_LR} for method in ("lora", "qlora"))
_HELD_OUT = {"data.eval_path": "eval.jsonl", "eval.every_steps": STEPS}
_ANSWERS = {"eval.prompts": f'["{PROMPT}"]', "eval.select": "exact_match", "eval.max_new_tokens": 4}
_CAP = {"cluster.env.PYTHONPATH": f"{REPOSITORY}/tests/gpu/cap:{os.environ.get('PYTHONPATH', '')}".rstrip(":")}
if REHEARSAL:
    # A process's memory can be capped only roughly, which takes a model too large for a CPU's slow bf16.
    _LORA |= {"model": "./wide", "compute.precision": "fp32", "optim.lr": 2e-3}
    # Each tensor gets a mapping of its own, so that the address space follows what is in use.
    _CAP |= {"cluster.env.MALLOC_MMAP_MAX_": 65536, "cluster.env.MALLOC_MMAP_THRESHOLD_": 2**17}
_FSDP_ON_TWO = {"cluster.devices": 2, "strategy": "fsdp_full_shard"}

_BASE = {
    "model": "./model",
    "data.path": "train.jsonl",
    "data.max_length": LONGEST,
    "train.batch_size": BATCH,
    "train.steps": STEPS,
    "method": "full",
    "optim.lr": FULL_LR,
    "optim.schedule": "constant",
    "optim.warmup_steps": 0,
    "hardware": "cpu" if REHEARSAL else "auto",
    "cluster.devices": 1,
    "strategy": "ddp",
    "compute.precision": "bf16",
    "compute.micro_tokens": MICRO_TOKENS,
    "compute.gradient_checkpointing": "none",
    "compute.compile": "false",
}

# The slowest first, since they start in this order.
RUNS = {
    "qlora-compiled": _QLORA | _LONG | _HELD_OUT,
    "lora-compiled": _LORA | {"compute.compile": "true"},
    "full-compiled": {"compute.compile": "true"},
    "capped": _LORA | _CAP | {"cluster.env.MEMORY_SHARE": 0.75, "compute.gradient_checkpointing": "auto"},
    "zero3": {"strategy": "zero3", "compute.gradient_checkpointing": "selective"} | _HELD_OUT | _ANSWERS,
    "zero2-offload": {"strategy": "zero2", "offload": "cpu_optimizer"},
    "zero3-offload": {"strategy": "zero3", "offload": "cpu"},
    "fsdp-offload": {"strategy": "fsdp_full_shard", "offload": "cpu", "compute.gradient_checkpointing": "full"},
    "full": {},
    "lora": _LORA,
    "qlora": _QLORA,
    "two-ddp": {"cluster.devices": 2},
    "two-zero3": {"cluster.devices": 2, "strategy": "zero3"},
    "two-fsdp": _FSDP_ON_TWO,
    **{f"two-{axis}": _FSDP_ON_TWO | {f"parallel.{axis}": 2} for axis in ("tensor", "context", "pipeline")},
}


def settings_of(name):
    return _BASE | RUNS[name]


@dataclass(frozen=True)
class Run:
    folder: Path
    output: str

    @property
    def launches(self):
        return json.loads((self.folder / "run.json").read_text())["launches"]

    @property
    def lines(self):
        return read_metrics(self.folder / "metrics.jsonl")

    def curve(self, key):
        return [line[key] for line in step_lines(self.lines)]


class Runs:
    """Most of a run's time goes to importing and compiling, so several share the GPU. Each counts its own memory."""

    def __init__(self, folder, wanted):
        from benchmarks.synthetic import random_rows
        from tests.data.toys import make_tokenizer

        self.folder = folder
        save_model(folder / "model", dtype="bfloat16", max_position_embeddings=LONGEST, **SHAPE)
        make_tokenizer().save_pretrained(folder / "model")
        if REHEARSAL:
            save_model(folder / "wide", **SHAPE, intermediate_size=8192, num_hidden_layers=6)
        lengths = np.random.RandomState(0).randint(LONGEST // 2, LONGEST + 1, (STEPS + 1) * BATCH)
        rows = random_rows(lengths, prompt_length=LONGEST // 8)
        self.eval_rows = rows[:BATCH]
        save_rows(folder / "eval.jsonl", self.eval_rows)
        save_rows(folder / "train.jsonl", rows[BATCH:])
        self.pool, self._started = ThreadPoolExecutor(_at_once()), {}
        for name in filter(wanted.__contains__, RUNS):
            self._start(name)

    def __getitem__(self, name):
        return self._start(name).result()

    def _start(self, name):
        if name not in self._started:
            self._started[name] = self.pool.submit(self._train, name)
        return self._started[name]

    def _train(self, name):
        settings = [f"{key}={value}" for key, value in settings_of(name).items()]
        output = shardwise("train", *settings, f"run.dir={name}", cwd=self.folder, timeout=800 if REHEARSAL else 300)
        if settings_of(name)["method"] == "full":  # gigabytes
            for part in ("checkpoints", "model"):
                shutil.rmtree(self.folder / name / part)
        return Run(self.folder / name, output)


def _at_once():
    room = 1 if REHEARSAL else min(cores() // 2, min(gpu.memory_gib for gpu in gpus()) // 11)
    return int(os.environ.get("GPU_RUNS_AT_ONCE") or max(1, room))
