"""Tries every causal language model type in transformers, and writes model-types.md. It takes about half an hour.

    python -m docs.model_types [TYPE ...]        with types, it only prints their rows

Each type's default config is admitted at its full size. A small model of it, with weights of its own, is then saved,
trained in full and with LoRA, and exported, beside plain transformers and peft. It exits 1 if any differs.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from docs.generate import row
from shardwise.admission.twin import find_twin
from shardwise.errors import UserError, first_line
from shardwise.model.stock import empty_model, stock_class
from shardwise.spec.layout import AXES
from shardwise.stored.describe import architecture_from
from tests import warm
from tests.admission.enrol import enrol
from tests.families import randomised

INTRODUCTION = """\
# Model types

Written by `python -m docs.model_types` with transformers {version}, on a CPU. This page is a record and not a list of
what is allowed: each model is [tested when it is first used](models.md#how-a-model-is-admitted).

Each type's default config was admitted at its full size, as a decoder where it can be either. A small model of the
type was then trained for two steps in full and with LoRA, and exported. Losses, gradient norms and the exports' losses
were compared with plain transformers and peft in fp32.

**Of the {built} types that transformers builds from their default config, {trains} train, and {wrong} differ.**

| Type | Way | Further axes | Why not better |
|---|---|---|---|
"""
WAYS = {"shared": "shared prefixes", "packed": "packed", "single": "one at a time"}


def default_config(kind):
    settings = transformers.AutoConfig.for_model(kind).to_dict() | {"is_encoder_decoder": False}
    settings |= {"is_decoder": True} if "is_decoder" in settings else {}
    settings |= {"causal": True} if "causal" in settings else {}
    return transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)


def try_type(kind):
    """Its way, its axes and a reason."""
    try:
        real = empty_model(default_config(kind))
    except Exception as error:
        return "not built", "", first_line(error)
    try:
        model = architecture_from(json.loads(real.config.to_json_string(use_diff=False)), kind)
    except UserError as error:
        return "refused", "", str(error).removeprefix(f"model.name={kind} ").partition(". Choose")[0]
    try:
        _train_a_small_one(real)
    except Exception as error:
        print(kind, traceback.format_exc(limit=-4)[-1500:], file=sys.stderr)
        return "differs" if isinstance(error, AssertionError) else "not tried", "", first_line(error)
    return WAYS[model.packing], ", ".join(axis for axis in AXES if axis not in model.obstacles), model.packing_reason


def _train_a_small_one(real):
    twin, _ = find_twin(real)
    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as name:
        folder, config = Path(name), twin.config
        small = (
            twin.stock if twin.stock.config.get_text_config() is not twin.stock.config else stock_class(config)(config)
        )
        randomised(small).save_pretrained(folder / "base")
        enrol(folder / "base", folder / "full")
        enrol(folder / "base", folder / "lora", "method=lora")


def main(kinds):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    warm.reserve()
    sys.executable = warm.python()
    lines, ways, everything = [], Counter(), sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3"])
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        for kind, (way, axes, reason) in zip(kinds or everything, pool.map(try_type, kinds or everything), strict=True):
            reason = reason.removeprefix("when its shrunken twin is packed, ").replace("|", "/")
            lines.append(row(f"`{kind}`", way, axes, reason[:150]))
            ways[way] += 1
            print(lines[-1], flush=True)
    if not kinds:
        counts = {"built": ways.total() - ways["not built"], "trains": sum(ways[way] for way in WAYS.values())}
        page = INTRODUCTION.format(version=transformers.__version__, wrong=ways["differs"] or "none", **counts)
        Path(__file__).with_name("model-types.md").write_text(page + "\n".join(lines) + "\n")
    sys.exit(ways["differs"] > 0)


if __name__ == "__main__":
    main(sys.argv[1:])
