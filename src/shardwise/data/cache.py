"""Data is tokenised once, into a cache folder named after everything that the tokens depend on."""

import errno
import fcntl
import hashlib
import json
import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import psutil

from shardwise.assets import cache_folder
from shardwise.config import Config
from shardwise.data.prepared import is_whole, seal
from shardwise.data.sources.locate import Located
from shardwise.data.summary import Summary
from shardwise.errors import UserError
from shardwise.files import publish
from shardwise.stored import tokenizer
from shardwise.stored.tokenizer import PROCESSOR_TEMPLATES, read_template

log = logging.getLogger(__name__)

_HASHED_BYTES, _HASHED_IN_ALL = 64 << 20, 1 << 30  # past these, a file is known by its size and times
_MODEL_FILES = ("config.json", "generation_config.json", "*token*", "vocab*", "merges.txt", "tekken.json", "*.jinja")
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class CacheEntry:
    config: Config
    sources: list[Located]
    model_folder: Path
    first_release: bool = False  # for a run that it began, whose held-out examples are chosen by their tokens
    tabled: bool = False  # for a run that began when every random order was drawn whole

    @cached_property
    def identities(self) -> dict[Path, str]:
        files = [file for located in self.sources for file in located.files]
        return dict(zip(files, identities(files), strict=True))

    @cached_property
    def folder(self) -> Path:
        return cache_folder() / "data" / short_name([self._settings, self.named(list(self.identities))])

    @cached_property
    def shards_folder(self) -> Path:
        """Where the shards wait to be joined. It is the same after a file is mended, so that the others' are kept."""
        return cache_folder() / "data" / f"{self._settings}.shards"

    def named(self, files: Sequence[Path]) -> list[tuple[str, str]]:
        return [(str(file), self.identities[file]) for file in files]

    def build(self, write: Callable[[Path], Summary]) -> None:
        """Safe beside others that do the same, even with no lock. `write` makes the folder that it is given."""
        with self.writing(), _lock(self.folder.with_suffix(".lock")):
            if is_whole(self.folder):
                return
            log.info("Tokenising the data. This happens once.")
            for abandoned in filter(_is_abandoned, self.shards_folder.glob("joined@*")):
                shutil.rmtree(abandoned, ignore_errors=True)
            draft = self.shards_folder / f"joined@{os.uname().nodename}@{os.getpid()}@{uuid.uuid4().hex[:8]}"
            try:
                seal(draft, write(draft))
                if self.folder.exists() and not is_whole(self.folder):
                    shutil.rmtree(self.folder, ignore_errors=True)
                publish(draft, self.folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
                with suppress(OSError):
                    self.shards_folder.rmdir()  # if it is empty
        shutil.rmtree(self.shards_folder, ignore_errors=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            yield
        except Exception as error:
            if is_whole(self.folder):  # another command has finished, and removed the shards
                return
            if not isinstance(error, OSError):
                raise
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                fix = (
                    "The finished shards are kept, so make room and repeat the command. Tokenising needs 16 bytes a "
                    "token, and leaves 8. Or move that folder, and set SHARDWISE_CACHE to its new place."
                )
            else:
                fix = "Set SHARDWISE_CACHE to a folder with room that every node can read."
            raise UserError(f"Cannot write the tokens to {cache_folder()}: {error.strerror or error}. {fix}") from None

    @cached_property
    def _settings(self) -> str:
        config, code = self.config, Path(__file__).parent
        model = model_files(config, self.model_folder)
        has_samples = any(located.request.source.weight % 1 for located in self.sources)
        inputs = {
            "settings": [config.data.model_dump(), config.objective.spec.rows, config.model.new_tokens],
            "sources": [located.request.key for located in self.sources],
            "model": [[file.name for file in model], identities(model)],
            "earlier": [self.first_release, self.tabled and has_samples],
            "template": config.model.chat_template and read_template(config.model.chat_template),
            "code": identities(sorted([*code.rglob("*.py"), *code.glob("*.jinja"), Path(tokenizer.__file__)])),
            "libraries": [version("transformers"), version("tokenizers")],
        }
        return short_name(inputs)


def short_name(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def model_files(config: Config, base: Path) -> list[Path]:
    return _files_in(base) + (_files_in(Path(config.model.adapter)) if config.model.adapter else [])


def identities(files: Sequence[Path], however_many: bool = False) -> list[str]:
    """What changes when a file does: a hash if that is quick, or `however_many` small files there are."""
    try:
        stamps = [file.stat() for file in files]
        are_few = however_many or sum(s.st_size for s in stamps if s.st_size <= _HASHED_BYTES) <= _HASHED_IN_ALL
        return [
            _hash(file) if are_few and s.st_size <= _HASHED_BYTES else f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}"
            for file, s in zip(files, stamps, strict=True)
        ]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or 'the data'}: {error.strerror}.") from None


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files_in(folder: Path) -> list[Path]:
    found = {
        file for pattern in (*_MODEL_FILES, *PROCESSOR_TEMPLATES) for file in folder.glob(pattern) if file.is_file()
    }
    return sorted(found.union(folder.glob("additional_chat_templates/*.jinja")))


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Many cluster file systems have no flock, and each refuses it with an error of its own."""
    with path.open("a") as file:
        with suppress(OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Another command is tokenising the same data; waiting for it.")
                fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _is_abandoned(draft: Path) -> bool:
    """By a command that was killed. On another node, only the time since it last wrote tells."""
    _, host, process, _ = draft.name.split("@")
    if host == os.uname().nodename and not psutil.pid_exists(int(process)):
        return True
    try:
        return time.time() - max(path.stat().st_mtime for path in (draft, *draft.rglob("*"))) > _ABANDONED_SECONDS
    except OSError:
        return False
