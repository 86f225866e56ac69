"""What a job was submitted with, so that it can say what has changed while it waited."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from shardwise.commands.inputs import data_files
from shardwise.config import Config
from shardwise.run.state import installed_versions
from shardwise.run.submission import Submission


def new_submission(asked: Config, files: Iterable[Path] | None = None) -> Submission:
    """`files` are watched for changes; by default the data's."""
    sources = {str(file): _stamp(file) for file in (data_files(asked) if files is None else files)}
    return Submission(asked=asked.model_dump(mode="json"), code=_code(), sources=sources)


def changed_code(submission: Submission) -> list[str]:
    now = _code()
    return [f"{name} ({was} -> {now.get(name)})" for name, was in submission.code.items() if now.get(name) != was]


def changed_sources(submission: Submission) -> list[str]:
    return [path for path, stamp in submission.sources.items() if _stamp(Path(path)) != stamp]


@cache
def _code() -> dict[str, str]:
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    versions = installed_versions()
    return versions | {"shardwise": f"{versions['shardwise']}+{hashlib.sha256(source).hexdigest()[:8]}"}


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns}"
