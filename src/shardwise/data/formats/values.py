"""One cell or JSON value becomes text or a structure."""

import ast
import datetime
import decimal
import json
from contextlib import suppress
from typing import Any

from shardwise.data.formats.names import normalise
from shardwise.data.rows import MAX_DEPTH, TOO_DEEP, RowError, WrittenNumber, excerpt

_YES_OR_NO = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0", "+1"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0", "0.0"), False),
    # Spreadsheets save TRUE and FALSE in their user's language.
    **dict.fromkeys(("wahr", "vrai", "verdadero", "vero", "verdadeiro", "ja", "oui", "sí", "是"), True),
    **dict.fromkeys(("falsch", "faux", "falso", "nein", "non", "否"), False),
}
_LONGEST_OPENED = 200_000


def by_name(fields: dict[str, Any]) -> dict[str, Any]:
    """The values that are not null, by normalised name."""
    named: dict[str, Any] = {}
    for key, value in fields.items():
        if value is not None and named.setdefault(normalise(str(key)), value) != value:
            raise RowError(f"two keys both mean {normalise(str(key))!r} and differ. Keep one.")
    return named


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if value is None:
        raise RowError(f"{name} is missing or null. Fill it in, or remove the row.")
    raise RowError(f"{name} must be text, not {excerpt(plain(value))}. Store it as a string.")


def as_yes_or_no(value: Any) -> bool | None:
    return None if isinstance(value, list | dict) else _YES_OR_NO.get(str(value).strip().lower())


def as_structure(value: Any, name: str) -> Any:
    """A table holds a list or an object as text: JSON, or Python's notation if pandas wrote it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    except ValueError as error:
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise RowError(f"{name} is not valid JSON ({error}): {excerpt(value)}. Mend or remove this row.") from None


def opened(value: Any) -> Any:
    """The list or object that a cell spells, or else the cell. For columns that are only watched."""
    if isinstance(value, str) and value.startswith(("[", "{")) and len(value) <= _LONGEST_OPENED:
        with suppress(RowError):
            return structure if isinstance(structure := as_structure(value, "it"), list | dict) else value
    return value


def plain(value: Any, depth: int = 0) -> Any:
    """Only what JSON can hold."""
    if depth > MAX_DEPTH:
        raise RowError(TOO_DEEP)
    if isinstance(value, dict):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def holds_text(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else isinstance(value, list | dict) and bool(value)
