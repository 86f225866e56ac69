"""A recipe in the making: each setting with the keys that it came from, and what the user must be told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwise.importers.keys import OFF, Key, Keys, read_keys


@dataclass
class Setting:
    value: Any
    keys: list[Key]  # none for a default
    note: str = ""


@dataclass
class Draft:
    file: Path
    tool: str
    keys: list[Key]  # of the file, and of those that it names
    settings: dict[str, Setting] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # where the meaning differs, and what was assumed
    edits: list[str] = field(default_factory=list)  # what is left to the user

    def value(self, name: str, default: Any = None) -> Any:
        return self.settings[name].value if name in self.settings else default

    def set(self, name: str, value: Any, *keys: Key, note: str = "") -> None:
        """The later one wins."""
        if name in self.settings and self.value(name) != value:
            self.drop(name, f"{keys[0].name if keys else note} wins over it")
        self.amend(name, value, *keys, note=note)

    def amend(self, name: str, value: Any, *keys: Key, note: str = "") -> None:
        """For a value that builds on the earlier one."""
        for key in keys:
            if key.fate == "needless" or not key.is_read:
                key.fate, key.reason = "translated", ""
        earlier = self.settings[name].keys if name in self.settings else []
        self.settings[name] = Setting(value, list(dict.fromkeys([*earlier, *keys])), note)

    def extend(self, name: str, items: list[str], key: Key) -> None:
        self.amend(name, list(dict.fromkeys([*self.value(name, []), *items])), key)

    def defaults(self, values: Mapping[str, Any]) -> None:
        """The other tool's, where they are not ours."""
        for name, value in values.items():
            self.settings.setdefault(name, Setting(value, [], f"{self.tool}'s default"))

    def drop(self, name: str, reason: str) -> None:
        """Takes out a setting that would have no effect."""
        for key in self.settings.pop(name).keys if name in self.settings else ():
            if key.fate == "translated" and not any(key in other.keys for other in self.settings.values()):
                key.needless(reason)

    def reject(self, name: str, reason: str) -> None:
        """Takes out one that cannot be had."""
        for key in self.settings.pop(name).keys:
            key.unsupported(reason)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def section(self, keys: Keys, name: str) -> Keys:
        """What stands under a key, or in the file that it names."""
        if not (key := keys.given(name)):
            return keys.under(name)
        if key.is_off:
            key.needless(OFF)
            return Keys()
        if not (path := key.find(key.text)):
            key.unsupported("the file that it names was not found. Import again from the folder that you train in")
            return Keys()
        key.needless("the file that it names is imported too")
        found = read_keys(path)
        self.keys += found.values()
        return found
