"""Settings become a `Config`, or one message that names each wrong key and its fix."""

from collections.abc import Mapping
from functools import cache
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardwise.config.problems import MOST_PROBLEMS, explain
from shardwise.config.schema import Config, schema_fields
from shardwise.config.text import MOST_DEPTH, nest, read_settings, shortened
from shardwise.errors import UserError, suggest
from shardwise.spec.options import AIO, DEEPSPEED, FSDP

MOST_KEYS = 2000  # in a file

_NO_ACCUMULATION = (
    " Set train.batch_size (examples per step) and compute.micro_tokens; gradient accumulation follows from them."
)
_OWN_OPTIONS = " The engines' files are generated. Set options under {}, or `shardwise import` your file."
_IN_A_FOLDER = " In defaults, a recipe in a folder is ./FOLDER/FILE.yaml, or begins with `# @package _global_`."
_HINTS = {
    **dict.fromkeys(("accum", "per_device"), _NO_ACCUMULATION),
    **dict.fromkeys(("deepspeed", "zero_optimization"), _OWN_OPTIONS.format(DEEPSPEED)),
    "fsdp": _OWN_OPTIONS.format(FSDP),
    "aio.": _OWN_OPTIONS.format(AIO),
    "accelerate": " Accelerate's config is generated. `shardwise import` translates yours.",
    "resume": " No key is needed: the same command resumes a run from its newest checkpoint.",
    "learning_rate": " The learning rate is optim.lr.",
    "hydra.": " Hydra only composes here. Use run.dir, cluster and --config-dir.",
    "_target_": " Recipes build no objects.",
}


@cache
def _known_keys() -> tuple[str, ...]:
    return tuple(key for key, _ in schema_fields())


def validate(settings: Mapping[str, Any], sources: Mapping[str, Path]) -> Config:
    """`sources` tells which file a key came from."""

    def located(key: str, problem: str) -> str:
        return f"{sources[key]}: {problem}" if key in sources else problem

    # A heading with nothing under it sets nothing.
    settings = {key: value for key, value in settings.items() if value is not None or not is_section(key)}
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


def check_shape(settings: Mapping[str, Any]) -> str | None:
    """Why a file's dotted keys make no tree, if they do not."""
    if len(settings) > MOST_KEYS:
        return f"it has more than {MOST_KEYS:,} keys; settings need only a few."
    for key in settings:
        if problem := too_deep(key):
            return problem
        for whole in accumulate(key.split(".")[:-1], "{}.{}".format):
            if settings.get(whole) is not None and not is_section(whole.removeprefix("sweep.")):
                return f"{shortened(whole)} is set twice, as a whole and by {shortened(key)}. Keep one."
    return None


def too_deep(key: str) -> str | None:
    if key.count(".") >= MOST_DEPTH:
        return f"{shortened(key)} is nested more than {MOST_DEPTH} levels deep; settings need only a few."
    return None


def is_section(key: str) -> bool:
    return bool(_keys_under(key))


def _keys_under(section: str) -> list[str]:
    return [key for key in _known_keys() if key.startswith(f"{section}.")]


def _unknown(key: str) -> str | None:
    known, key = _known_keys(), shortened(key)
    if key in known or any(key.startswith(f"{mapping}.") for mapping in known):
        return None
    if inside := _keys_under(key):
        return f"{key} is a section, not a key. Set one of {', '.join(inside)}."
    hints = [hint for word, hint in _HINTS.items() if word in key]
    if (inner := key.partition(".")[2]) in known:
        hints.append(f" Did you mean {inner}?{_IN_A_FOLDER}")
    hints += [f" Did you mean {other}?" for other in known if other.split(".")[-1] == key.split(".")[-1]]
    spelled = [other.removesuffix(".name") for other in known] + list(known)
    return f"{key} is not a known key.{(hints or [suggest(key, spelled)])[0]}"
