"""A model of a preset's shape with random weights, and tokens to train it on."""

import json
import shutil
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from shardwise.data.store import NO_LABEL
from shardwise.hardware.machine import cores
from shardwise.model.blueprint import Blueprint
from shardwise.stored.describe import architecture_from, preset_settings
from tests.tiny import SHAPE

_TOKENS_IN_USE = 64  # so few that the loss falls within a few steps, and a wrong gradient shows in it


def preset_shape(preset):
    if preset == "tiny":
        return SHAPE | {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    return preset_settings()[preset]


def blueprint_of_shape(config, shape, fast_paths=()):
    return Blueprint.of(config, architecture_from(shape, "synthetic"), AutoConfig.for_model(**shape), fast_paths)


def random_model(shape, folder, store):
    """Each layer is one file in `store`, written once. `folder` links to them, so a shallower model costs nothing."""
    architecture, files = AutoConfig.for_model(**shape, dtype="bfloat16"), defaultdict(dict)
    for name, size in architecture_from(shape, "synthetic").parameter_shapes.items():
        files[".".join(name.split(".")[:3]) + ".safetensors"][name] = size
    for path in (store, folder):
        path.mkdir(parents=True, exist_ok=True)
    missing = [file for file in files if not (store / file).exists()]
    needed = sum(2 * np.prod(size) for file in missing for size in files[file].values())
    if needed > shutil.disk_usage(store).free:
        raise SystemExit(f"The weights need {needed / 2**30:.0f} GiB, more than is free in {store}. Choose a --folder.")
    with ThreadPoolExecutor(min(16, cores())) as pool:  # torch draws a tensor's values on one thread
        list(pool.map(lambda file: _write(store / file, files[file]), missing))
    for file in files:
        (folder / file).hardlink_to(store / file)
    index = {"metadata": {}, "weight_map": {name: file for file, sizes in files.items() for name in sizes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    architecture.save_pretrained(folder)
    return folder


def _write(path, sizes):
    generator = torch.Generator().manual_seed(zlib.crc32(path.name.encode()))

    def values(size):
        return torch.ones(size) if len(size) == 1 else torch.empty(size).normal_(std=0.02, generator=generator)

    draft = path.with_suffix(".partial")
    save_file({name: values(size).bfloat16() for name, size in sizes.items()}, draft, {"format": "pt"})
    draft.rename(path)


def random_rows(lengths, prompt_length):
    """All begin with one unlabelled prompt. Rows that are near each other share nothing after it."""
    random = np.random.RandomState(0)
    prompt, rows = random.randint(_TOKENS_IN_USE, size=prompt_length).tolist(), []
    for number, length in enumerate(lengths):
        own = [number % _TOKENS_IN_USE, *random.randint(_TOKENS_IN_USE, size=length - prompt_length - 1).tolist()]
        rows.append({"input_ids": prompt + own, "labels": [NO_LABEL] * prompt_length + own})
    return rows
