"""The numbers that a row holds beside its text."""

from typing import Any

from shardwise.config.schema.data import Columns
from shardwise.data.formats.conversation import named_columns
from shardwise.data.formats.fields import Cells
from shardwise.data.formats.names import normalise
from shardwise.data.formats.screening import Findings
from shardwise.data.formats.values import as_yes_or_no
from shardwise.data.formats.verdicts import as_value
from shardwise.data.rows import RowError, excerpt


def row_weight(row: Cells, columns: Columns, found: Findings) -> float:
    name, *others = named_columns(row, columns, found, "weight")
    if others:
        raise RowError("data.columns.weight names one column. Keep one.")
    if (weight := _number(cell := row.take(name))) is None or weight < 0:
        raise RowError(f"its weight, {name}, is {excerpt(cell)}. Give it a number of 0 or more, or remove the row.")
    return weight


def numeric_columns(written: dict[str, Any], row: Cells) -> dict[str, float]:
    """Of those that are not trained on, as the file spells them. They then count as read."""
    others = {name: _number(cell) for name, cell in written.items() if normalise(name) not in row.read}
    numbers = {name: number for name, number in others.items() if number is not None and not name.startswith(".")}
    row.read.update(map(normalise, numbers))
    return numbers


def _number(cell: Any) -> float | None:
    """The same whether the file is JSON or a table. Yes is 1 and no is 0."""
    if isinstance(cell, list | dict):
        return None
    if isinstance(value := as_value(cell), float):
        return value
    return None if (says_yes := as_yes_or_no(cell)) is None else float(says_yes)
