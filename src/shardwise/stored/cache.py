"""What has been found out about a model is kept, under a name that covers all that the answer depends on."""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from shardwise.assets import cache_folder
from shardwise.files import write_atomically

_DECIDING_PACKAGES = ("admission", "engines", "model", "spec", "stored")


def cached(question: object, answer: Callable[[], str], is_final: Callable[[str], bool] = bool) -> str:
    """Of several processes that ask at once, one works. Where the cache cannot be written, each does."""
    name = hashlib.sha256(json.dumps([question, _software()], sort_keys=True).encode()).hexdigest()[:20]
    path = cache_folder() / "models" / f"{name}.json"
    with ExitStack() as lock:
        if not path.is_file():
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                lock.enter_context(FileLock(path.with_suffix(".lock")))
        with suppress(OSError, ValueError):
            json.loads(text := path.read_text())
            return text
        if is_final(text := answer()):
            with suppress(OSError):
                write_atomically(path, text)
        return text


@cache
def _software() -> list[str]:
    root = Path(__file__).parents[1]
    code = sorted(file for package in _DECIDING_PACKAGES for file in (root / package).rglob("*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in code)).hexdigest()
    return [digest, *map(version, ("transformers", "torch", "peft"))]
