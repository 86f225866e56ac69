"""Whether the trials' held-out scores mean the same."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardwise.config.schema import schema_fields
from shardwise.spec.tables import REWARDS

Trial = tuple[Mapping[str, Any], Mapping[str, str]]  # its learned settings, and its fingerprints

_DEFAULTS = {key: field.default for key, field in schema_fields() if key.startswith("objective.")}


def incomparable(trials: Iterable[Trial], select: str) -> str | None:
    """Why not, and what to do. `select` is the field that ranks them."""
    learned, fingerprints = list(zip(*trials, strict=True)) or ((), ())
    if len({each.get("held_out") for each in fingerprints} - {None}) > 1:
        return (
            "they are taken over different held-out rows, or different parts of them. Give all the same held-out "
            "data and data.train_on, and a data.max_length that it fits in."
        )
    measure = select.partition("/")[0].removeprefix("eval_")
    settings = [{k: v for k, v in (_DEFAULTS | dict(each)).items() if k in _DEFAULTS} for each in learned]
    if measure in ("loss", REWARDS[1]) and any(each != settings[0] for each in settings):
        return (
            f"the objective's settings differ, and each gives the {measure} a scale of its own. "
            f"Set eval.select={REWARDS[0]}, or a metric."
        )
    return None
