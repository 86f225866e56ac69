"""A setting that had no effect on any row is a mistake, which only the whole data can show."""

from shardwise.config.schema.data import Data
from shardwise.data.formats.screening import chat_settings, ignored_names
from shardwise.data.formats.verdicts import read_tests


def unused_setting(data: Data, used: set[tuple[str, str]]) -> str | None:
    """`used` is that of the rows' `Findings`."""
    columns = data.columns
    if ("conversation", "") not in used and (keys := chat_settings(data)):
        return f"data.{keys[0]} applies to conversations, and the data has only raw text or ready tokens. Unset it."
    named = {
        **{
            key: [part.strip() for part in (getattr(columns, key) or "").split(",")]
            for key in ("prompt", "response", "text", "chosen", "rejected")
        },
        "system": [columns.system or ""],
        "label": [test.name for test in read_tests(columns.label)],
        "ignore": list(ignored_names(columns.ignore)),
    }
    for key, names in named.items():
        for name in names:
            if name and (f"columns.{key}", name) not in used:
                return f"data.columns.{key} names {name!r}, which no row has. Correct the name, or take it out."
    return None
