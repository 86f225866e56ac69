"""What `model.config`, `model.new_tokens` and an adapter's own tables make of the model in a folder."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from shardwise.config.peft import AdapterFolder
from shardwise.config.schema.learning import Model
from shardwise.errors import UserError, suggest
from shardwise.spec.architecture import Architecture
from shardwise.stored.cache import cached
from shardwise.stored.tokenizer import load_tokenizer, tokenizer_of, vocabulary_size

Settings = dict[str, Any]

_ROPE = ("rope_parameters", "rope_scaling")  # transformers 5's name, and 4's
_OF_ANY_ROPE = ("rope_theta", "partial_rotary_factor")


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A config.json with the changes, which are to its language model. Making them twice changes nothing more."""
    if not changes:
        return settings
    if isinstance(text := settings.get("text_config"), dict):
        own = {key: value for key, value in changes.items() if key != "text_config"}
        outer = {key: value for key, value in own.items() if key in settings and key not in _ROPE}
        return settings | outer | {"text_config": changed(text, own | changes.get("text_config", {}))}
    result = _merged(settings, {key: value for key, value in changes.items() if key not in _ROPE})
    if asked := _rope(changes):
        rope = _rope(settings)
        if asked.get("rope_type", rope.get("rope_type")) != rope.get("rope_type"):
            rope = {key: rope[key] for key in _OF_ANY_ROPE if key in rope}
        rope = _merged(rope, asked)
        result |= {key: rope[key] for key in _OF_ANY_ROPE if key in rope and key in settings}
        result |= dict.fromkeys([key for key in _ROPE if key in settings] or _ROPE[:1], rope)
    return result


def check_changes(folder: Path, settings: Settings, model: Model) -> None:
    """transformers would take any key, and ignore one that it does not know."""

    def check() -> str:
        from transformers import AutoConfig
        from transformers.modeling_rope_utils import RopeParameters

        text = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code).get_text_config()
        known = {*text.to_dict(), *settings, *([*_ROPE, "rope_theta"] if getattr(text, _ROPE[0], None) else [])}
        own = {key: value for key, value in model.config.items() if key != "text_config"}
        for key in (own := own | model.config.get("text_config", {})):
            if key == "vocab_size":
                raise UserError("model.config.vocab_size follows from the tokenizer. Add tokens with model.new_tokens.")
            if key not in known:
                raise UserError(
                    f"model.config.{key} is no key of a {text.model_type} model's config.{suggest(key, known)}"
                )
        rope, layer_types = (
            _rope(changed({_ROPE[0]: getattr(text, _ROPE[0], None)}, own)),
            getattr(text, "layer_types", None) or (),
        )
        if (typed := [name for name in rope if name in layer_types]) and (
            flat := [key for key in rope if key not in layer_types]
        ):
            raise UserError(f"This model has RoPE by type of layer. Set model.config.{_ROPE[0]}.{typed[0]}.{flat[0]}.")
        for each in [rope[name] for name in typed] or [rope]:
            is_scaled = each.get("rope_type", "default") != "default"
            heeded = {
                "rope_type",
                *_OF_ANY_ROPE,
                *_rope(text.to_dict()),
                *(RopeParameters.__annotations__ if is_scaled else ()),
            }
            if odd := [key for key in each if key not in heeded]:
                fix = suggest(odd[0], heeded) if is_scaled else " Set its rope_type too, such as yarn or linear."
                raise UserError(f"model.config sets RoPE's {odd[0]}, which would have no effect.{fix}")
        return json.dumps(True)

    if model.config:
        cached([settings, model.config], check)


def with_changes(architecture: Architecture, model: Model, base: Path, skeleton: Path | None) -> Architecture:
    """A run's `skeleton` has recorded the tokens."""
    vocab, new = token_rows(model, base, skeleton if skeleton and skeleton.is_dir() else None)
    changes = model.config | ({"vocab_size": vocab} if vocab and (new or model.adapter) else {})
    architecture = replace(architecture, config_changes=changes, new_tokens=new)
    if not vocab or vocab == vocabulary_size(base):
        return architecture
    others = [name for name, shape in architecture.parameter_shapes.items() if architecture.vocab in shape[:1]]
    if others := [name for name in others if name not in architecture.tables and "embed" in name]:
        raise UserError(
            f"{model.name} takes no new tokens, since {others[0]} also has a row for each. Use its unused ones."
        )
    return architecture.with_vocab(vocab)


def token_rows(model: Model, base: Path, skeleton: Path | None = None) -> tuple[int | None, tuple[int, ...]]:
    """How many rows the tables have, and the new tokens' ids. Those take a table's spare rows first."""
    new = _new_ids(model, base, skeleton) if model.new_tokens else ()
    if skeleton:
        return vocabulary_size(skeleton) if new or model.adapter else None, new
    vocab = (AdapterFolder.read(Path(model.adapter)).vocab if model.adapter else None) or vocabulary_size(base)
    return max(vocab or 0, max(new) + 1) if new else vocab, new


@cache
def _new_ids(model: Model, base: Path, skeleton: Path | None) -> tuple[int, ...]:
    tokenizer = load_tokenizer(skeleton) if skeleton else tokenizer_of(model, base)
    return tuple(tokenizer.convert_tokens_to_ids(model.new_tokens))


def _rope(settings: Mapping[str, Any]) -> Settings:
    """However it is spelled."""
    found = {key: settings[key] for key in _OF_ANY_ROPE[:1] if key in settings}
    for key in _ROPE:
        found |= settings.get(key) or {}
    return {"rope_type" if key == "type" else key: value for key, value in found.items()}


def _merged(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    def one(old: Any, new: Any) -> Any:
        return _merged(old, new) if isinstance(old, dict) and isinstance(new, dict) else new

    return settings | {key: one(settings.get(key), value) for key, value in changes.items()}
