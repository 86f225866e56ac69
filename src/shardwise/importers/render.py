"""A draft as a recipe, with its account in comments, and as a few lines for the terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from shardwise.config.interpolation import escaped
from shardwise.config.text import as_text, shortened
from shardwise.importers.draft import Draft, Setting
from shardwise.importers.keys import Fate, Key

_WIDTH = 120
_UNKNOWN = "not known here, so whatever it did is not done"


class _TextDumper(yaml.SafeDumper):
    """Recipes are read as text, so only a null needs quotes to stay text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeDumper.yaml_implicit_resolvers.items()
    }


_TextDumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"'),
)


def recipe_text(draft: Draft) -> str:
    """What needs a look comes first, then the settings, and last what needs none."""
    lines = [*_comment(f"Imported from {draft.file.name}, a config for {draft.tool}.")]
    for title, items in _to_heed(draft).items():
        lines += _section(title, items)
    section = None
    for name, setting in draft.settings.items():
        lines += [""] * (name.partition(".")[0] != section)
        section = name.partition(".")[0]
        lines += _setting(draft, name, setting)
    lines += _section("Needless here", _by_reason(draft, "needless"))
    return "\n".join(lines) + "\n"


def summary(draft: Draft) -> list[str]:
    counts = Counter(key.fate for key in draft.keys)
    lines = [
        f"{draft.file}, a config for {draft.tool}: {counts['translated']} keys translated, {counts['needless']} "
        f"needless here, {counts['unsupported']} unsupported. The recipe's comments name each."
    ]
    for title, items in _to_heed(draft).items():
        lines += [f"{title}:", *(f"- {item}" for item in items)] if items else []
    return [*map(_printable, lines)]


def _to_heed(draft: Draft) -> dict[str, list[str]]:
    return {"Left to edit": draft.edits, "Warnings": draft.warnings, "Unsupported": _by_reason(draft, "unsupported")}


def _by_reason(draft: Draft, fate: Fate) -> list[str]:
    groups: dict[str, list[Key]] = {}
    for key in draft.keys:
        if key.fate == fate:
            groups.setdefault(key.reason or _UNKNOWN, []).append(key)
    return [f"{_names(draft, keys)}: {reason}{'' if reason.endswith('?') else '.'}" for reason, keys in groups.items()]


def _names(draft: Draft, keys: Iterable[Key]) -> str:
    """Without their values, one of which may be a secret."""
    return ", ".join(shortened(key.name if key.file == draft.file else f"{key.file.name}:{key.name}") for key in keys)


def _section(title: str, items: list[str]) -> list[str]:
    return ["", f"# {title}:", *(line for item in items for line in _comment(f"- {item}", "  "))] if items else []


def _setting(draft: Draft, name: str, setting: Setting) -> Iterator[str]:
    value = escaped(name, as_text(setting.value))
    origin = "; ".join(filter(None, [_names(draft, setting.keys), setting.note]))
    line = f"{_flow(name)}: {_flow(value)}"
    if len(line) + len(origin) + 4 <= _WIDTH:
        yield f"{line}  # {_printable(origin)}"
        return
    yield from _comment(origin)
    yield from [f"{_flow(name)}:", *(f"  - {_flow(item)}" for item in value)] if isinstance(value, list) else [line]


def _flow(value: Any) -> str:
    """On one line."""
    options: dict[str, Any] = {"default_flow_style": True, "allow_unicode": True, "sort_keys": False, "width": 2**30}
    return yaml.dump([value], Dumper=_TextDumper, **options).strip()[1:-1]


def _comment(text: str, indent: str = "") -> list[str]:
    wrapped = textwrap.wrap(
        _printable(text), _WIDTH - 2, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return [f"# {line}" for line in wrapped]


def _printable(text: str) -> str:
    """A line break in another file's text would end a comment."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
