"""Images, sound and video are refused: without them, a model would learn to describe what it cannot see."""

import re
import shlex
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from shardwise.data.formats import names
from shardwise.data.rows import RowError, excerpt

ONLY_TEXT = "only text is trained, not images, audio or video"
MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|mov|mkv|avi|webm)\Z", re.IGNORECASE)

_NAME = re.compile(
    r"(input_)?(image|img|audio|video)s?(_(path|url|file|bytes|data|base64|\d+)s?)?|pixel_values(_videos)?|inline_data"
)
_PAYLOAD = frozenset(("source", "data", "url", "path", "file_id"))
_MAGIC = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|II\*\0|MM\0\*|fLaC|OggS|ID3|\xff\xfb|....ftyp", re.DOTALL)
_DATA_URI = re.compile(r"data:(image|audio|video)/[\w.+-]+;base64,")
_PLACEHOLDER = re.compile(r"<\|?(image|img|audio|video)[\w ]*\|?>")


def check_row(fields: dict[str, Any], chosen: Collection[str], ignored: Collection[str]) -> None:
    """`chosen` and `ignored` are the columns that `data.columns` names as text to learn, and as not to be read."""
    for name, value in fields.items():
        if name in names.CONVERSATION or not (_is_media(value) or (name not in chosen and _names_media(name, value))):
            continue
        found = f"the column {name!r} holds media, and {ONLY_TEXT}."
        if marker := _PLACEHOLDER.search(str([item for key, item in fields.items() if key != name])):
            raise RowError(f"{found} The text refers to it as {marker[0]}, so remove such rows.")
        if name in chosen or name in names.KNOWN_COLUMNS:
            raise RowError(f"{found} Remove such rows.")
        if name not in ignored:
            fix = shlex.quote(f"data.columns.ignore={','.join([*sorted(ignored), name])}")
            raise RowError(f"{found} Remove such rows or, if the text stands without it, set {fix}.")


def check_keys(fields: dict[str, Any]) -> None:
    """Of a message or one of its parts, by normalised name."""
    for name, value in fields.items():
        if _names_media(name, value):
            raise RowError(f"its key {name!r} holds media, and {ONLY_TEXT}. Remove such rows.")


def check_parts(parts: list[Any]) -> None:
    """For a list that could also be any other JSON, such as a tool's result."""
    if part := next(filter(_is_media_part, parts), None):
        raise RowError(f"it has a part of type {excerpt(part['type'])}, and {ONLY_TEXT}. Remove such rows.")


@lru_cache(maxsize=4096)
def _is_media_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def _names_media(name: str, value: Any) -> bool:
    if name == "file_name":  # as the metadata of an image or audio folder of `datasets` has it
        return isinstance(value, str) and bool(MEDIA_FILE.search(value))
    return _is_media_name(name) and _is_filled(value)


def _is_filled(value: Any) -> bool:
    """Rows of text alone in a mixed data set have an empty list there."""
    if isinstance(value, list | dict):
        return any(item is not None and item != "" for item in (value.values() if isinstance(value, dict) else value))
    return value.strip() not in ("", "[]") if isinstance(value, str) else isinstance(value, bytes)


def _is_media(value: Any) -> bool:
    """Whatever its column is called. `datasets` stores an image or a sound as its bytes or its path."""
    if isinstance(value, list):
        return bool(value) and not isinstance(value[0], int | float) and any(map(_is_media, value))
    if isinstance(value, dict):
        if value.keys() <= {"bytes", "path"}:
            return _is_media(value.get("bytes")) or bool(MEDIA_FILE.search(str(value.get("path"))))
        return _is_media_part(value)
    if isinstance(value, bytes):
        return bool(_MAGIC.match(value))
    return isinstance(value, str) and bool(_DATA_URI.match(value))


def _is_media_part(part: Any) -> bool:
    if not (isinstance(part, dict) and isinstance(kind := part.get("type"), str) and _is_media_name(kind)):
        return False
    return len(part) == 1 or any(key in _PAYLOAD or _is_media_name(str(key)) for key in part)
