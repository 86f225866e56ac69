"""Settings become a `Config`, or one message that names each wrong key and its fix."""

from collections.abc import Mapping
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardwise.config.problems import MOST_PROBLEMS, explain
from shardwise.config.schema import Config, schema_fields
from shardwise.config.text import MOST_DEPTH, nest, read_settings, shortened
from shardwise.errors import UserError, suggest

_NO_ACCUMULATION = " Set train.batch_size (examples per step) and compute.micro_tokens; accumulation follows from them."
_ONE_PLACE = " DeepSpeed's and Accelerate's files are generated from strategy, offload, compute, train and optim."
_HINTS = {"accum": _NO_ACCUMULATION, "per_device": _NO_ACCUMULATION, "deepspeed": _ONE_PLACE, "accelerate": _ONE_PLACE}


@cache
def _known_keys() -> tuple[str, ...]:
    return tuple(key for key, _ in schema_fields())


def validate(settings: Mapping[str, Any], sources: Mapping[str, Path]) -> Config:
    """`sources` tells which file a key came from."""

    def located(key: str, problem: str) -> str:
        return f"{sources[key]}: {problem}" if key in sources else problem

    # A heading with nothing under it sets nothing.
    settings = {key: value for key, value in settings.items() if value is not None or not _keys_under(key)}
    unknown = (located(key, problem) for key in settings if (problem := _unknown(key)))
    if problems := list(islice(unknown, MOST_PROBLEMS)):
        raise UserError("\n".join(problems))
    try:
        return Config.model_validate(nest(settings))
    except ValidationError as error:
        raise UserError("\n".join(located(*found) for found in explain(error, settings).items())) from None


def read_config(path: Path) -> Config:
    """A run's resolved `config.yaml`."""
    settings = read_settings(path, limited=False)
    return validate(settings, dict.fromkeys(settings, path))


def check_no_overlap(settings: Mapping[str, Any], path: Path) -> None:
    """A file gives a key as a whole or by its parts, such as `cluster.env` or `cluster.env.NAME`."""
    for whole in (key for key in _known_keys() if settings.get(key) is not None):
        if part := next((key for key in settings if key.startswith(f"{whole}.")), None):
            raise UserError(f"{path}: {whole} is set twice, as a whole and by {part}. Keep one.")


def _keys_under(section: str) -> list[str]:
    return [key for key in _known_keys() if key.startswith(f"{section}.")]


def _unknown(key: str) -> str | None:
    known = _known_keys()
    if key.count(".") >= MOST_DEPTH:
        return f"{shortened(key)} is nested more than {MOST_DEPTH} levels deep; settings need only a few."
    key = shortened(key)
    if key in known or any(key.startswith(f"{mapping}.") for mapping in known):
        return None
    if inside := _keys_under(key):
        return f"{key} is a section, not a key. Set one of {', '.join(inside)}."
    hints = [hint for word, hint in _HINTS.items() if word in key]
    hints += [f" Did you mean {other}?" for other in known if other.split(".")[-1] == key.split(".")[-1]]
    spelled = [other.removesuffix(".name") for other in known] + list(known)
    return f"{key} is not a known key.{(hints or [suggest(key, spelled)])[0]}"
