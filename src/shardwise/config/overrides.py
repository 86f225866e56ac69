"""The command line's `key=value`, `+key=value`, `++key=value` and `~key`. Values stay as typed."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardwise.config.documents import Setting
from shardwise.config.schema.options import full_name
from shardwise.config.text import is_text, shortened
from shardwise.config.validate import is_section, too_deep
from shardwise.errors import UserError, suggest

DELETE = "~"

_DELETION = re.compile(r"~[\w.-]+")


def is_override(word: str) -> bool:
    return "=" in word or bool(_DELETION.fullmatch(word))


def parse_overrides(overrides: Iterable[str]) -> dict[str, str | None]:
    """By key, in the order in which they apply. A deletion keeps its `~`."""
    return {key: parse_value(value) for key, value in split_overrides(overrides).items()}


def split_overrides(overrides: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in map(split_override, overrides):
        found.pop(key, None)
        found[key] = value
    return found


def split_override(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not is_override(override) or not key.lstrip("+~"):
        raise UserError(f"'{override}' is not a setting. Write key=value, with no spaces around the '='.")
    if not is_text(override):
        raise UserError(f"{shortened(ascii(override))} holds a NUL or is not UTF-8. Retype it, or rename the file.")
    if problem := too_deep(key):
        raise UserError(problem)
    return key.lstrip("+"), value if equals else "null"


def parse_value(value: str) -> str | None:
    """Quotes are understood, but never needed."""
    quoted = len(value) >= 2 and value[0] == value[-1] and value[0] in "'\"" and value[0] not in value[1:-1]
    return value[1:-1] if quoted else None if value == "null" else value


def with_overrides(
    settings: Mapping[str, Setting], typed: Mapping[str, Any], checked: bool = True
) -> dict[str, Setting]:
    """A value replaces all that is under its key. Where only some of the settings are given, nothing is `checked`."""
    found = dict(settings)
    for key, value in typed.items():
        name = key.removeprefix(DELETE)
        under = [other for other in found if f"{full_name(other)}.".startswith(f"{full_name(name)}.")]
        if key != name and checked:
            _check_deletion(name, value, {other: found[other] for other in under}, found)
        for other in under if key != name or not is_section(key) else ():
            del found[other]
        if key == name:
            found[key] = Setting(value)
    return found


def _check_deletion(key: str, value: Any, deleted: Mapping[str, Setting], known: Iterable[str]) -> None:
    if all(setting.is_default for setting in deleted.values()):
        raise UserError(
            f"~{shortened(key)} has nothing to delete: the recipe does not set it.{suggest(key, set(known) - {key})} "
            "To unset a default, write key=null."
        )
    if value is not None and (now := deleted.get(key, deleted.get(f"{key}.name", Setting("a section"))).value) != value:
        raise UserError(shortened(f"~{key}={value} deletes nothing, as {key} is {now}. Write just ~{key}."))
