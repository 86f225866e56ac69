"""Data is tokenised once, into a cache folder named after everything that the tokens depend on."""

import hashlib
import json
import logging
import os
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from shardwise import hub
from shardwise.assets import cache_folder
from shardwise.config import Config
from shardwise.data.build import build
from shardwise.data.model_files import read_template
from shardwise.data.shapes.convert import check_columns
from shardwise.data.sources import hub_sets
from shardwise.data.sources.locate import Located, locate_on_disk, requests
from shardwise.data.store import TokenData
from shardwise.data.summary import Summary
from shardwise.errors import UserError
from shardwise.files import publish

log = logging.getLogger(__name__)

_SUMMARY = "summary.json"
_HASHED_BYTES = 64 << 20  # a larger file is known by its size and times
_MODEL_FILES = ("config.json", "generation_config.json", "*token*", "vocab*", "merges.txt", "tekken.json", "*.jinja")


@dataclass(frozen=True)
class PreparedData:
    folder: Path
    tokens: TokenData
    summary: Summary

    @classmethod
    def open(cls, folder: Path) -> "PreparedData":
        return cls(folder, TokenData.open(folder), Summary.model_validate_json((folder / _SUMMARY).read_bytes()))

    @property
    def fingerprint(self) -> str:
        """Of the training and evaluation tokens and labels alone."""
        return self.summary.fingerprint

    @property
    def end_token_ids(self) -> list[int]:
        """What generation must stop on: the template's end tokens, then EOS."""
        return self.summary.end_token_ids


def prepare(config: Config) -> PreparedData:
    check_sources(config)
    model_folder = hub.tokenizer_folder(config.model)
    sources = [
        (hub_sets.downloaded(request) or hub_sets.download(request)) if request.on_hub else locate_on_disk(request)
        for request in requests(config.data)
    ]
    folder = _cache_entry(config, sources, model_folder)
    if not _is_whole(folder):
        try:
            _build_once(config, sources, model_folder, folder)
        except OSError as error:
            raise UserError(
                f"Cannot write the tokens to {folder.parent}: {error.strerror or error}. "
                "Set SHARDWISE_CACHE to a folder with room that every node can read."
            ) from None
    prepared = PreparedData.open(folder)
    for warning in [located.note for located in sources if located.note] + prepared.summary.warnings:
        log.warning(warning)
    return prepared


def check_sources(config: Config) -> None:
    """The mistakes that can be found without reading any data or using the network."""
    check_columns(config.data.columns)
    for request in requests(config.data):
        if not request.on_hub:
            locate_on_disk(request)
    if config.model.chat_template:
        read_template(config.model.chat_template)


def is_prepared(config: Config) -> bool:
    found = _at_hand(config)
    sources = [located for located in found if located]
    return len(sources) == len(found) and _is_whole(_cache_entry(config, sources, hub.tokenizer_folder(config.model)))


def source_bytes(config: Config) -> int:
    """The size of the input files as stored. A Hub data set counts once it has been downloaded."""
    return sum(file.stat().st_size for located in _at_hand(config) if located for file in located.files)


def _at_hand(config: Config) -> list[Located | None]:
    return [hub_sets.downloaded(each) if each.on_hub else locate_on_disk(each) for each in requests(config.data)]


def _cache_entry(config: Config, sources: list[Located], model_folder: Path) -> Path:
    model_files = {file for pattern in _MODEL_FILES for file in model_folder.glob(pattern) if file.is_file()}
    model_files.update(model_folder.glob("additional_chat_templates/*.jinja"))
    code = Path(__file__).parent
    inputs = {
        "settings": config.data.model_dump(),
        "data": [[(str(file), _identity(file)) for file in located.files] for located in sources],
        "model": {file.name: _identity(file) for file in sorted(model_files)},
        "template": config.model.chat_template and read_template(config.model.chat_template),
        "code": [_identity(file) for file in sorted([*code.rglob("*.py"), *code.glob("*.jinja")])],
        "libraries": [version("transformers"), version("tokenizers")],
    }
    return cache_folder() / "data" / hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:20]


def _identity(path: Path) -> str:
    try:
        status = path.stat()
        if status.st_size > _HASHED_BYTES:
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _is_whole(folder: Path) -> bool:
    """Clusters purge old scratch files one by one."""
    try:
        sizes = json.loads((folder / "files.json").read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _build_once(config: Config, sources: list[Located], model_folder: Path, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info("Another command is tokenising the same data; waiting for it.")
        lock.acquire()
    # The draft has a name of its own, since some cluster file systems lock only within one node.
    draft = folder.with_suffix(f".draft-{os.uname().nodename}")
    try:
        if _is_whole(folder):
            return
        shutil.rmtree(draft, ignore_errors=True)  # left by a command that was killed
        log.info("Tokenising the data. This happens once.")
        summary = build(config, sources, model_folder, draft)
        (draft / _SUMMARY).write_text(summary.model_dump_json(), encoding="utf-8")
        _seal(draft)
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release()


def _seal(folder: Path) -> None:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in files}
    (folder / "files.json").write_text(json.dumps(sizes))
