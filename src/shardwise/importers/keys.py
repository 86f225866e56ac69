"""Another tool's file as its keys, each of which records what became of it."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from shardwise.config.text import MOST_BYTES, parse_yaml, read_tree, shortened
from shardwise.errors import UserError
from shardwise.files import typed_path

Fate = Literal["translated", "needless", "unsupported"]

OFF = "turned off"

_JSON_LACKS = "JSON takes no comments, no ``` lines, and no comma before a closing bracket."
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


@dataclass(eq=False)
class Key:
    """It counts as unsupported until something says otherwise, so none can be dropped in silence."""

    file: Path
    name: str  # dotted, as `datasets.0.path`
    value: Any  # text, None, a list without mappings, or an empty mapping
    fate: Fate = "unsupported"
    reason: str = ""  # empty while nothing has read it

    @property
    def is_read(self) -> bool:
        return self.fate != "unsupported" or bool(self.reason)

    def needless(self, reason: str) -> None:
        self.fate, self.reason = "needless", reason

    def unsupported(self, reason: str) -> None:
        self.fate, self.reason = "unsupported", reason

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.file}: {shortened(self.name)} {problem}")

    @property
    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self._expected("one value")
        return self.value.strip()

    @property
    def word(self) -> str:
        """To look up in a table, where 3.0 is 3."""
        return self.text.lower().removesuffix(".0")

    @property
    def is_auto(self) -> bool:
        return isinstance(self.value, str) and self.word == "auto"

    @property
    def number(self) -> float:
        try:
            number = float(self.text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self._expected("a number, such as 3 or 0.5")
        return number

    @property
    def count(self) -> int:
        if self.number < 1 or self.number % 1:
            raise self._expected("a whole number of 1 or more")
        return int(self.number)

    @property
    def is_on(self) -> bool:
        if self.word not in _TRUE + _FALSE:
            raise self._expected("true or false")
        return self.word in _TRUE

    @property
    def is_off(self) -> bool:
        """Of a value of any type: whether it asks for nothing."""
        return not self.value or str(self.value).strip().lower() in (*_FALSE, "0.0", "none")

    @property
    def items(self) -> list[str]:
        """A list, or one value alone."""
        items = self.value if isinstance(self.value, list) else [self.value]
        if not all(isinstance(item, str) for item in items):
            raise self._expected("a list of names")
        return [item.strip() for item in items]

    @property
    def names(self) -> list[str]:
        """Also where commas part them."""
        return [name.strip() for item in self.items for name in item.split(",") if name.strip()]

    def find(self, path: str) -> Path | None:
        """The tools start from the working folder, which was most likely that of this key's file, or one above."""
        folders = (Path.cwd(), *typed_path(self.file).parents)
        places = (typed_path(path if path.startswith("~") else folder / path) for folder in folders)
        return next(filter(os.path.isfile, places), None)

    def _expected(self, what: str) -> UserError:
        return self.error(f"is {shortened(repr(self.value))}. Make it {what}.")


class Keys(dict[str, Key]):
    """By their names within one file, or one section of it."""

    def given(self, name: str) -> Key | None:
        """The key, if it has a value."""
        key = self.get(name)
        if key and key.value in (None, "", [], {}):
            key.needless("left empty")
            return None
        return key

    def under(self, section: str) -> "Keys":
        self.given(section)
        prefix = f"{section}."
        return Keys({name.removeprefix(prefix): key for name, key in self.items() if name.startswith(prefix)})

    def entries(self, section: str) -> list["Keys"]:
        """Those of a list of mappings."""
        entries: dict[str, Keys] = {}
        for name, key in self.under(section).items():
            index, _, inner = name.partition(".")
            if index.isdecimal() and inner:
                entries.setdefault(index, Keys())[inner] = key
        return list(entries.values())

    def unread(self) -> Iterator[tuple[str, Key]]:
        return ((name, key) for name, key in self.items() if not key.is_read)


def read_keys(path: Path) -> Keys:
    keys = Keys()
    for name, value in _leaves(_read_json(path) if path.suffix.lower() == ".json" else read_tree(path)):
        if name in keys:
            raise keys[name].error("is set twice. Keep one.")
        keys[name] = Key(path, name, value)
    return keys


def _read_json(path: Path) -> dict[str, Any]:
    """YAML's reader refuses JSON's tabs, so it gets the file as one line, to make text of it and apply the limits."""

    def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in pairs:
            if found.setdefault(name, value) != value:
                raise UserError(f"{path}: {shortened(name)} is set twice. Keep one.")
        return found

    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise UserError(f"{path} is larger than {MOST_BYTES // 2**20} MiB, the limit for settings.")
        parsed = json.loads(text, object_pairs_hook=once, parse_float=str, parse_constant=str)
        tree = parse_yaml(json.dumps(parsed, ensure_ascii=False))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}. {_JSON_LACKS}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{path} cannot be used: {getattr(error, 'problem', error)}.") from None
    if not isinstance(tree, dict):
        raise UserError(f'{path} must hold one object of settings, such as {{"zero_optimization": {{"stage": 2}}}}.')
    return tree


def _leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if value and _holds_keys(value):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _holds_keys(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_holds_keys, value)))
