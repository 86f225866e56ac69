"""The `Architecture` of a named model: shipped for a preset, and otherwise what `admission/` makes of its config."""

import json
import logging
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from shardwise.config.groups import read_facts, shipped_files
from shardwise.config.schema.learning import Model
from shardwise.errors import UnrunnableError
from shardwise.spec.architecture import Architecture
from shardwise.stored.cache import cached
from shardwise.stored.changes import changed, check_changes, with_changes
from shardwise.stored.hub import config_folder, tokenizer_folder
from shardwise.stored.portable import plain_config
from shardwise.stored.quantisation import read_scheme
from shardwise.stored.tensors import has_own_head, read_model_json

log = logging.getLogger(__name__)

PRESET_FOLDER = Path(__file__).with_name("presets")
UNTRIED = "two processes on this machine could not try it"  # an obstacle that may be gone next time

_SHAPES = PRESET_FOLDER / "shapes.yaml"
_ADMISSION_SECONDS = 600
_NO_PART_OF_THE_MODEL = ("dtype", "torch_dtype", "transformers_version", "_name_or_path")
_TIE = "tie_word_embeddings"
_ON_ONE_CORE = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def model_architecture(model: Model) -> Architecture:
    is_as_stored = not (model.revision or model.config or model.new_tokens or model.adapter)
    if is_as_stored and (preset := _presets().get(model.name)):
        return architecture_from_json((PRESET_FOLDER / f"{preset}.json").read_text())
    return folder_architecture((tokenizer_folder if model.new_tokens else config_folder)(model), model)


def folder_architecture(folder: Path, model: Model, skeleton: Path | None = None) -> Architecture:
    """The weights, if they are there, decide whether the head is tied, unless a run's `skeleton` has recorded it."""
    path = folder / "config.json"
    try:
        settings = json.loads(path.read_bytes())
        read_scheme(settings, model.name)
        check_changes(folder, settings, model)
        architecture = architecture_from(
            changed(settings, model.config), model.name, folder if model.trust_remote_code else None
        )
    except (ValueError, TypeError, AttributeError, OSError) as error:
        problem = f"is not a model's config ({error}). Use the one that came with the model."
        raise UnrunnableError(f"{path} {problem}") from None
    if skeleton and skeleton.is_dir():
        recorded, stated = (each.get(_TIE) for each in (read_model_json(skeleton / "config.json"), settings))
        is_untied = recorded is False and stated is not False
    else:
        is_untied = architecture.tied and has_own_head(folder, architecture)
    return with_changes(architecture.untied() if is_untied else architecture, model, folder, skeleton)


def run_architecture(skeleton: Path, model: Model) -> Architecture:
    """From a run's own files alone."""
    return folder_architecture(skeleton, model, skeleton)


def architecture_from(settings: dict[str, Any], name: str, code: Path | None = None) -> Architecture:
    """`settings` are a config.json's, and `code` is the folder of Python files that the user trusts."""
    settings = {key: value for key, value in plain_config(settings).items() if key not in _NO_PART_OF_THE_MODEL}
    sources = code and [file.read_text() for file in sorted(code.glob("*.py"))]
    answer = cached([settings, sources], lambda: _admit(settings, name, code), lambda text: UNTRIED not in text)
    return architecture_from_json(answer)


@cache
def architecture_from_json(text: str) -> Architecture:
    return _adapter().validate_json(text)


def architecture_as_json(architecture: Architecture) -> str:
    return _adapter().dump_json(architecture, exclude_defaults=True).decode()


def preset_settings() -> dict[str, dict[str, Any]]:
    """Each preset's config.json, as far as it decides the architecture."""
    shapes = read_facts(_SHAPES)
    return {name: {key: value for key, value in shape.items() if key != "base_model"} for name, shape in shapes.items()}


def _admit(settings: dict[str, Any], name: str, code: Path | None) -> str:
    """In a process of its own, which imports torch, forks ranks, and may run the model's code."""
    if sys.stderr.isatty():
        log.info("Checking the architecture of %s on a small copy of it. This happens once.", name)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(settings))
        for file in code.glob("*.py") if code else ():
            (folder / file.name).write_bytes(file.read_bytes())
        command = [sys.executable, "-P", "-m", "shardwise.admission", scratch, *(["--trust"] if code else [])]
        try:
            output = subprocess.run(
                command, env=os.environ | _ON_ONE_CORE, capture_output=True, text=True, timeout=_ADMISSION_SECONDS
            ).stderr
        except subprocess.TimeoutExpired:
            output = f"it took over {_ADMISSION_SECONDS} s"
        if (answer := folder / "architecture.json").is_file():
            return answer.read_text()
        if (refusal := folder / "refusal.txt").is_file():
            raise UnrunnableError(f"model.name={name} {refusal.read_text()}")
    cause = (output.strip().splitlines() or ["it was killed"])[-1]
    raise UnrunnableError(f"The check of model.name={name} did not finish: {cause}. `shardwise doctor` may say why.")


@cache
def _adapter() -> TypeAdapter[Architecture]:
    return TypeAdapter(Architecture)


@cache
def _presets() -> dict[str, str]:
    """By Hub id, for each preset's model and the base model that it was tuned from."""
    files, shapes = shipped_files("model"), read_facts(_SHAPES)
    return {name: preset for preset in files for name in (files[preset]["name"], shapes[preset].get("base_model"))}
