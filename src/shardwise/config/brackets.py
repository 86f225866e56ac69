"""Lists and mappings as they are typed on the command line: `[a, b]` and `{a: b}`."""

import re
from itertools import accumulate
from typing import Any

import yaml

from shardwise.config.text import RefusedYamlError, parse_yaml

QUOTE_THE_ITEMS = 'Write a list like ["first item", "second item"]'

_PIECE = re.compile(r"""\\,|(?:^|(?<=[,\[{:\s]))(?:'[^']*'|"[^"]*")(?=\s*(?:[,\]}]|$))|.""", re.DOTALL)


def split_at_commas(text: str) -> list[str]:
    """Those outside brackets and quotes. YAML and Hydra would refuse much that people type, such as a `?` or a `'`."""
    items, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in "[{") - (piece in "]}" and depth > 0)
        if piece == "," and not depth:
            items.append("")
        else:
            items[-1] += "," if piece == "\\," else piece
    return [item.strip() for item in items] if len(items) > 1 else items


def parse_brackets(value: Any, of_text: bool = False) -> Any:
    """Other values come back as they are. In a list `of_text`, an item such as `Note: this` is no mapping."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    if text[0] + text[-1] in ("[]", "{}"):
        try:
            parsed = parse_yaml(text)
            if not (of_text and isinstance(parsed, list) and any(isinstance(item, dict) for item in parsed)):
                return _with_tight_pairs(parsed)
        except RefusedYamlError as error:
            raise ValueError(error.problem) from None
        except yaml.YAMLError:
            pass
    if text[0] == "{" or not _is_list(text):
        return value
    return [_item(item.strip(), of_text) for item in split_at_commas(text[1:-1]) if item.strip()]


def _with_tight_pairs(parsed: Any) -> Any:
    """Hydra writes a mapping as `{a:1}`, in which YAML sees a key without a value."""
    if isinstance(parsed, dict):
        pairs = (
            str(key).partition(":")[::2] if item is None and ":" in str(key) else (key, item)
            for key, item in parsed.items()
        )
        return {key: _with_tight_pairs(item) for key, item in pairs}
    return [_with_tight_pairs(item) for item in parsed] if isinstance(parsed, list) else parsed


def _is_list(text: str) -> bool:
    """It is not where the first bracket closes early, as in `[INST] Hello [/INST]`."""
    pieces = _PIECE.findall(text)
    depths = list(accumulate((piece in "[{") - (piece in "]}") for piece in pieces))
    if 0 not in depths or (depths[-1] and text.endswith("]")):
        raise ValueError(f"its brackets do not pair up. {QUOTE_THE_ITEMS}")
    rest = "".join(pieces[depths.index(0) + 1 :])
    if re.match(r"\s*,\s*\[", rest):
        raise ValueError(f"that is several lists, which only `shardwise sweep` takes. {QUOTE_THE_ITEMS}")
    return not rest


def _item(text: str, of_text: bool) -> Any:
    if not text.startswith(("'", '"') if of_text else ("'", '"', "{")):
        return text
    try:
        return parse_yaml(text)
    except yaml.YAMLError:
        raise ValueError(f"an item's quotes or braces cannot be read. {QUOTE_THE_ITEMS}") from None
