"""An export's config and tokenizer files, in a form that transformers 4 and 5 read alike. Servers often pin 4."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from shardwise.files import digest
from shardwise.stored.cache import cached
from shardwise.stored.quantisation import CONFIG_KEYS
from shardwise.stored.tensors import read_model_json

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")

# Not tekken.json: where mistral-common is installed, it would take the place of the trained chat template.
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json")
_NOT_CARRIED = ("chat_template", "auto_map", "backend", "is_local", "local_files_only", "tokenizer_file", "from_slow")


def plain_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Without a quantisation, and with RoPE under version 4's keys too: it would take its default theta in silence."""
    settings = {key: value for key, value in settings.items() if key not in CONFIG_KEYS}
    rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    if rope and not any(isinstance(value, dict) for value in rope.values()):  # version 4 has none by type of layer
        settings |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if "partial_rotary_factor" not in rope:  # some models with one have other names for these two outside it
            rope.pop("rope_theta", None)
        settings["rope_scaling"] = None if rope.get("rope_type", rope.get("type", "default")) == "default" else rope
    return settings


def carry_tokenizer(base: Path, folder: Path) -> None:
    """`folder` holds the tokenizer as it was trained with. The base's own files join it."""
    for name in _VOCABULARY_FILES:
        if (base / name).is_file():
            shutil.copyfile(base / name, folder / name)
    # Version 5 rebuilds some tokenizers, Llama 2's among them, to give other ids, and those were trained.
    own, trained = base / "tokenizer.json", folder / "tokenizer.json"
    if own.is_file() and trained.is_file() and _behave_alike(own, trained):
        shutil.copyfile(own, trained)
    if (own := base / "tokenizer_config.json").is_file():
        write_json(folder / own.name, read_model_json(own) | read_model_json(folder / own.name))
    make_tokenizer_portable(folder)


def carry_processor(base: Path, folder: Path) -> None:
    """Servers want a vision model's settings for images. A template in them would hide the trained one."""
    for name in PROCESSOR_FILES:
        if (base / name).is_file():
            settings = read_model_json(base / name)
            write_json(folder / name, {key: value for key, value in settings.items() if key != "chat_template"})


def make_tokenizer_portable(folder: Path) -> None:
    """Names the one class that both versions have, and that takes `tokenizer.json` as it is."""
    path, backend_file = folder / "tokenizer_config.json", folder / "tokenizer.json"
    if not path.is_file() or not backend_file.is_file():
        return
    backend = read_model_json(backend_file)
    settings = {key: value for key, value in read_model_json(path).items() if key not in _NOT_CARRIED}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["model_input_names"] = ["input_ids", "attention_mask"]  # version 4 would add token_type_ids
    settings["added_tokens_decoder"] = {str(token.pop("id")): token for token in backend.get("added_tokens") or []}
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if "add_prefix_space" in (pre_tokenizer := backend.get("pre_tokenizer") or {}):  # version 4 sets it from here
        settings["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
    write_json(path, settings)


def write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")


def _behave_alike(one: Path, other: Path) -> bool:
    """Loading both takes seconds with a large vocabulary, so the answer is remembered."""
    question = ["tokenizers alike", version("tokenizers"), digest([one, other])]
    return json.loads(cached(question, lambda: json.dumps(_behaviour(one) == _behaviour(other))))


def _behaviour(path: Path) -> tuple[dict[str, Any], list[int]]:
    """What decides the ids, whichever release of the library wrote the file."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    return json.loads(tokenizer.to_str()) | {"post_processor": None}, tokenizer.encode("").ids
