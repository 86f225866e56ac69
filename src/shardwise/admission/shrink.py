"""Configs of the same kind as a model's, but small. They go by the words in a key, and most are only guesses to try."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from transformers import PreTrainedConfig

from shardwise.model.stock import text_config, without_noise

Settings = dict[str, Any]

SHORT = 8  # what windows, chunks and the like become: well below the length of the twin's sequences

_VOCAB, _HEADS, _NARROW = 256, 4, 64
_WIDTH = r"hidden|embed|embd|d_model|^dim$|lru_width|d_ssm|^emb_dim"
_HEAD_COUNT = r"(?<!d_)heads?(_per_layer)?$|n_groups$"
_DEPTH = r"num_hidden_layers|num_blocks"
_TOKEN = r"token_(id|ids|index)$|_(id|index)$"
_LIMITS = {
    r"vocab": _VOCAB,
    r"intermediate|ffn|d_ff|^dff$|n_inner|mlp_(dim|size)|feed_forward_size|d_inner": _NARROW,
    r"rank$": 32,
    r"^topk_group$": 1,
    r"^n_group$|expert_groups?$|per_tok|top_k(_experts)?$|moe_(top)?k$": 2,
    r"experts$|expert_num$": 8,
}
_NOT_A_LENGTH = "|".join(
    [_WIDTH, _HEAD_COUNT, _TOKEN, *_LIMITS, r"dim|head|layer|position|n_ctx|seq_len|theta|rope|base"]
)


def narrow_settings(stock_config: PreTrainedConfig) -> Iterator[Settings]:
    """Of the language model, the smallest first. Heads keep their size, since much else depends on it."""
    text = text_config(stock_config)
    small = _changed(text.to_dict(), _within_limits)
    for key in text.sub_configs:  # towers that a model has within it
        small[key] = _changed(small.get(key), lambda key, number: min(number, 2) if re.search(_DEPTH, key) else number)
    hidden, heads = (_common(text, key) for key in ("hidden_size", "num_attention_heads"))
    if hidden and heads and heads > _HEADS:
        if any(value for key, value in small.items() if key.endswith("head_dim")):
            yield _with_width(small, text, min(hidden, _NARROW), lambda count: min(count, _HEADS))
        width = _HEADS * 8 * math.ceil(hidden / heads / 8)  # grouped products want rows of whole 16 bytes
        yield _with_width(small, text, width, lambda count: max(1, count * _HEADS // heads))
        yield _with_width(small, text, width, lambda count: count)
    elif hidden and hidden > _NARROW:
        yield _with_width(small, text, _NARROW, lambda count: max(1, count * _NARROW // hidden))
    yield small


def with_depth(settings: Settings, text: PreTrainedConfig, depth: int) -> Settings:
    """The first layers."""
    whole = text.num_hidden_layers

    def cut(key: str, value: Any) -> Any:
        if key == "per_layer_config" and value:
            return {number: changes for number, changes in value.items() if int(number) < depth}
        if isinstance(value, list | tuple) and len(value) == whole:
            return value[:depth]
        return value

    return {key: cut(key, value) for key, value in settings.items()} | {_key(text, "num_hidden_layers"): depth}


def lengths(settings: Settings) -> list[str]:
    """The keys of all large numbers that are not known to be something else. Each may be a reach, such as a window."""
    return [key for key in settings if not re.search(_NOT_A_LENGTH, key) and shortened(settings, [key]) != settings]


def shortened(settings: Settings, keys: list[str]) -> Settings:
    return settings | {key: _changed(settings[key], lambda _, number: min(number, SHORT)) for key in keys}


def quiet_and_capped(settings: Settings) -> Settings:
    """Without noise, so that two runs can be compared, and with caps so low that a missed one shows."""
    numbers = {key: value for key, value in settings.items() if type(value) in (int, float) and value}
    return settings | without_noise(settings) | {key: 2.0 for key in numbers if "softcap" in key}


def config_of(stock_config: PreTrainedConfig, settings: Settings) -> PreTrainedConfig:
    """A wrapper's towers stay as large as they are, since they get no values."""
    text = text_config(stock_config)
    small = type(text)(**copy.deepcopy(settings))
    if text is stock_config:
        return small
    wrapper = copy.deepcopy(stock_config)
    wrapper.text_config = small
    return wrapper


def _within_limits(key: str, number: int) -> int:
    if re.search(_TOKEN, key):
        return number % _VOCAB if number > 0 else number
    return min([number, *(limit for pattern, limit in _LIMITS.items() if re.search(pattern, key))])


def _with_width(settings: Settings, text: PreTrainedConfig, width: int, fewer: Callable[[int], int]) -> Settings:
    hidden, query_heads = _common(text, "hidden_size"), [_common(text, "num_attention_heads")]
    for each in (settings, *(settings.get("per_layer_config") or {}).values()):
        query_heads += [count for key, count in each.items() if key.endswith("attention_heads")]

    def change(key: str, number: int) -> int:
        if re.search(_HEAD_COUNT, key):
            if re.search(r"key_value|kv", key):
                return min(number, _HEADS if number in query_heads else 2)
            return (
                min(number, _HEADS) if "attention" in key or key == _key(text, "num_attention_heads") else fewer(number)
            )
        is_width = re.search(_WIDTH, key) and not re.search(r"position|layer|head|vocab", key)
        return number * width // hidden if is_width and number >= hidden // 2 and number > _NARROW else number

    return _changed(settings, change)


def _changed(value: Any, change: Callable[[str, int], int], key: str = "") -> Any:
    """Each whole number, however deep."""
    if isinstance(value, dict):
        return {name: _changed(each, change, str(name)) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_changed(each, change, key) for each in value]
    return change(key, value) if type(value) is int else value


def _key(text: PreTrainedConfig, common_name: str) -> str:
    return text.attribute_map.get(common_name, common_name)


def _common(text: PreTrainedConfig, common_name: str) -> int:
    """0 if the model has no one such number."""
    value = text.to_dict().get(_key(text, common_name))
    return value if type(value) is int else 0
