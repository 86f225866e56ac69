"""Tries every causal language model type in transformers, and writes model-types.md. It takes about half an hour.

    python -m docs.model_types [TYPE ...]        with types, only their rows are made again

It exits 1 if any differs from plain transformers.
"""

import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from docs.blocks import row
from shardwise.admission.twin import NoTwinError, find_twin
from shardwise.doctor.training import reference
from shardwise.engines.ranks import Ranks
from shardwise.errors import UserError, first_line
from shardwise.model.stock import empty_model, use_attention
from shardwise.private import forget_layout
from shardwise.spec.layout import AXES
from shardwise.stored.describe import architecture_from
from tests import warm
from tests.admission.enrol import ROWS, assert_steps, enrol, trainer_of

PAGE = Path(__file__).with_name("model-types.md")
INTRODUCTION = """\
# Model types

Written by `python -m docs.model_types` with transformers {version}, on a CPU. This page is a record, and not a list of
what is allowed: each model is [tested when it is first used](models.md#how-a-new-model-is-checked).

Each type's default config was checked at its full size, with `is_decoder: true` where it can be either. A small model
of the type was then saved, and trained for two steps in fp32: on one process in full and with LoRA, and on two under
`ddp`, `fsdp_full_shard` and `zero3`. Losses, gradient norms and the exports' losses were compared with plain
transformers and peft, under eager attention.

**Of the {built} types that could be built, {trains} train, and {wrong} differ.**

The second column says how sequences go through the model, and the last says why a faster way failed its check.

| Type | Way | Parallelism | Why not a faster way |
|---|---|---|---|
"""
WAYS = {"shared": "shared prefixes", "packed": "packed", "single": "one at a time"}
STRATEGIES = ("ddp", "fsdp_full_shard", "zero3")

# What some default configs leave for the model's maker to say.
UNSET = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
}


def default_model(kind):
    settings = transformers.AutoConfig.for_model(kind).to_dict() | {"is_encoder_decoder": False}
    settings |= {key: True for key in ("is_decoder", "causal") if key in settings}
    settings |= {key: value for key, value in UNSET.items() if settings.get(key, value) is None}
    if kind == "lfm2_moe":
        settings["layer_types"] = ["conv", "full_attention"] * (settings["num_hidden_layers"] // 2)
    return empty_model(transformers.AutoConfig.for_model(settings.pop("model_type"), **settings))


def try_type(kind):
    """Its way, its axes and a reason."""
    try:
        real = default_model(kind)
    except Exception as error:
        return "not built", "", first_line(error)
    try:
        model = architecture_from(json.loads(real.config.to_json_string(use_diff=False)), kind)
    except UserError as error:
        return "refused", "", str(error).removeprefix(f"model.name={kind} ").partition(". Choose")[0]
    try:
        twin, _ = find_twin(real)
        if twin.is_noisy:
            return "not compared", "", "it is noisy in training"
        if model.packing == "single" and model.stock_attention == "sdpa" and is_chaotic(twin):
            return "not compared", "", "transformers' own SDPA and eager attention give it different losses"
        with tempfile.TemporaryDirectory() as folder:
            train_a_small_one(twin, Path(folder))
    except NoTwinError:
        return "not compared", "", model.packing_reason
    except StrictDataclassError:
        return "not compared", "", "its config does not allow a small model to be saved"
    except Exception as error:
        print(kind, traceback.format_exc(limit=-3)[-1200:], file=sys.stderr)
        return "differs" if isinstance(error, AssertionError) else "fails", "", first_line(error)
    return WAYS[model.packing], ", ".join(axis for axis in AXES if axis not in model.obstacles), model.packing_reason


def is_chaotic(twin):
    """Where rounding flips the model's own choices, as in a sparse attention, stock kernels disagree too."""

    def losses(attention):
        use_attention(twin.stock.config, attention)
        return [reference.summed_loss(twin.stock, each).item() for each in ROWS]

    return not np.allclose(losses("sdpa"), losses("eager"))


def train_a_small_one(twin, folder):
    twin.stock.save_pretrained(base := folder / "base")
    _, expected = enrol(base, folder / "full")
    enrol(base, folder / "lora", "method=lora")

    def run(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store")), rank=rank, world_size=2)
        for name in STRATEGIES:
            try:
                ranks = Ranks(rank, 2, torch.device("cpu"), None)
                assert_steps(trainer_of(base, folder / f"{name}-{rank}", ranks, f"strategy={name}"), expected)
            except Exception as error:
                (folder / "fault").write_text(f"under {name}, {error!r}\n{traceback.format_exc(limit=-2)}")
                os._exit(1)
            forget_layout()

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    assert not (folder / "fault").exists(), (folder / "fault").read_text()
    assert [process.exitcode for process in ranks] == [0, 0], "two ranks did not finish"


def write_page(rows):
    ways = Counter(line.split(" | ")[1] for line in rows.values())
    counts = {"built": ways.total() - ways["not built"], "trains": sum(ways[way] for way in WAYS.values())}
    wrong = ways["differs"] + ways["fails"]
    introduction = INTRODUCTION.format(version=transformers.__version__, wrong=wrong or "none", **counts)
    PAGE.write_text(introduction + "".join(f"{line}\n" for _, line in sorted(rows.items())))
    return wrong


def main(kinds):
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    import_module("shardwise.engines.zero.engine")  # once, and not in every rank
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    server, sys.executable = warm.reserve(), warm.python()
    rows = {kind: line for line, kind in re.findall(r"^(\| `(.*?)` .*)", PAGE.read_text(), re.M)} if kinds else {}
    kinds = kinds or sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3"])
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        for kind, (way, axes, reason) in zip(kinds, pool.map(try_type, kinds), strict=True):
            reason = re.sub(r"^when its shrunken twin is packed, (it raises NotImplementedError: )?", "", reason)
            rows[kind] = row(f"`{kind}`", way, axes, reason.replace("|", "/")[:150])
            print(rows[kind], flush=True)
            wrong = write_page(rows)
    shutil.rmtree(server)
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main(sys.argv[1:])
