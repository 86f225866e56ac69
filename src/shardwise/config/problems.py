"""What pydantic finds, in the user's keys."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from shardwise.config.text import shortened
from shardwise.errors import suggest

MOST_PROBLEMS = 20  # that one message names


def explain(error: ValidationError, settings: Mapping[str, Any]) -> dict[str, str]:
    """One sentence a key; a union of types fails once for each of its members."""
    expectations: dict[str, list[str]] = {}
    for failure in error.errors()[:MOST_PROBLEMS]:
        where = ".".join(map(str, failure["loc"]))
        key = next((key for key in settings if f"{where}.".startswith(f"{key}.")), where)
        message = re.sub(r"^Value error, |^Input should be |, unable to .*", "", failure["msg"])
        expected = failure["msg"].startswith("Input should be")
        expectations.setdefault(key, []).append(f"expected {message}" if expected else message)
    explained = {}
    for key, messages in expectations.items():
        text = " or ".join(dict.fromkeys(messages)).replace(" or expected ", " or ")
        if key in settings:
            value = shortened("null" if settings[key] is None else str(settings[key]))
            nearest = suggest(value, re.findall(r"'(\w+)'", text))
            text = f"{key}={value}: {text}{'' if text.endswith('?') else '.'}{nearest}"
        explained[key] = text if key in settings or key in text else f"{key}: {text}"
    return explained
