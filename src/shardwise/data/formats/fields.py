"""A row whose columns are found by name."""

from typing import Any

from shardwise.data.formats import names
from shardwise.data.formats.values import as_structure, by_name


class Cells:
    """It remembers which of its columns have been read."""

    def __init__(self, written: dict[str, Any]) -> None:
        self.fields, self.written = by_name(written), list(written)
        self.read: set[str] = set()
        self._around: dict[str, dict[str, Any]] = {}  # objects that a value was taken out of

    def has(self, name: str) -> bool:
        return names.normalise(name) in map(names.normalise, self.written)

    def take(self, name: str) -> Any:
        """`a.b` and `a.0` reach inside a column."""
        column, *steps = map(names.normalise, [name] if "." not in name or self.has(name) else name.split("."))
        self.read.add(column)
        value, path = self.fields.get(column), column
        for step in steps:
            is_text = isinstance(value, str) and not value.lstrip().startswith(("[", "{", "("))
            value = [value] if is_text and step == "0" else as_structure(value, column)  # one answer, or a list of them
            if isinstance(value, list):
                value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
            elif isinstance(value, dict):
                self._around.setdefault(path, by_name(value)).pop(step, None)
                value = by_name(value).get(step)
            else:
                value = None
            path += f".{step}"
        return value

    def structure(self, choices: tuple[str, ...]) -> Any:
        """A column of such a name that holds prose is not what is looked for."""
        for name in choices:
            value = self.fields.get(name)
            if isinstance(value, list | dict) or (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
                return as_structure(self.take(name), name)
        return None

    def first(self, choices: tuple[str, ...]) -> Any:
        return next((self.take(name) for name in choices if name in self.fields), None)

    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self.fields.items() if name not in self.read} | self._around
