"""A data set on the Hub becomes Arrow files in the cache of `datasets`."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from shardwise.assets import cache_folder
from shardwise.data.sources import splits
from shardwise.data.sources.locate import Located
from shardwise.data.sources.request import Request
from shardwise.errors import UserError
from shardwise.files import write_atomically
from shardwise.stored.hub import COMMIT


def downloaded(request: Request) -> Located | None:
    """The last download, unless the Hub can be reached and has a newer version. A commit needs no network."""
    revision = request.source.revision
    try:
        record = json.loads(_record_path(request, revision).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not COMMIT.fullmatch(revision or "") and _current_commit(request) not in (None, record["commit"]):
        return None
    located = _located(request, record)
    return located if all(file.is_file() for file in located.files) else None


def download(request: Request) -> Located:
    import datasets

    source, commit = request.source, _current_commit(request)
    if source.revision and not commit:  # offline, `datasets` would load whichever version it has
        raise UserError(
            f"{request}: the revision {source.revision} is not in the cache, and the Hub could not be reached or does "
            "not have it. Check the id, the revision and your access (`hf auth login`), or run it once online."
        )
    try:
        stored = datasets.load_dataset(source.path, source.config, revision=commit, keep_in_memory=False)
    except Exception as error:  # `datasets` has no common class for its errors
        reason = " ".join(str(error).split("Example of usage")[0].split())
        if isinstance(error, ValueError) and "config" in reason.lower() and (first := re.search(r"\['(.+?)'", reason)):
            raise UserError(f"{request}: {reason} Choose one, such as {request.setting('config', first[1])}") from None
        raise UserError(
            f"{request} is not a file or folder, and could not be loaded from the Hub ({reason}). "
            "Check the spelling and your access (`hf auth login`)."
        ) from None
    files = {str(split): [entry["filename"] for entry in rows.cache_files] for split, rows in stored.items()}
    record = {"commit": commit, "splits": files}
    for revision in {source.revision, commit or source.revision}:
        _record_path(request, revision).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_record_path(request, revision), json.dumps(record))
    return _located(request, record)


def _current_commit(request: Request) -> str | None:
    from huggingface_hub import dataset_info

    try:
        return dataset_info(request.source.path, revision=request.source.revision, timeout=10).sha
    except Exception:  # offline, or no such data set, which loading it reports
        return None


def _located(request: Request, record: dict[str, Any]) -> Located:
    split = splits.choose_stored(request, list(record["splits"]))
    return Located(request, [Path(name) for name in record["splits"][split]], commit=record["commit"], split=split)


def _record_path(request: Request, revision: str | None) -> Path:
    name = json.dumps([request.source.path, request.source.config, revision])
    return cache_folder() / "data" / "hub" / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
