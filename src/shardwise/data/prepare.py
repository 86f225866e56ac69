"""Data is tokenised once, into a cache folder named after everything that the tokens depend on."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from shardwise.assets import cache_folder
from shardwise.config import Config
from shardwise.config.schema.data import Data
from shardwise.data.assemble import build
from shardwise.data.formats.convert import check_columns
from shardwise.data.prepared import PreparedData, is_whole, seal
from shardwise.data.sources import hub_sets
from shardwise.data.sources.locate import Located, files_on_disk, locate_on_disk
from shardwise.data.sources.request import Request, requests
from shardwise.data.store import TokenStore
from shardwise.data.summary import Summary
from shardwise.errors import UserError
from shardwise.files import publish
from shardwise.stored import hub, tokenizer
from shardwise.stored.tokenizer import PROCESSOR_TEMPLATES, read_template

log = logging.getLogger(__name__)

_HASHED_BYTES = 64 << 20  # a larger file is known by its size and times
_MODEL_FILES = ("config.json", "generation_config.json", "*token*", "vocab*", "merges.txt", "tekken.json", "*.jinja")


def prepare(config: Config, first_release: bool = False) -> PreparedData:
    """`first_release` is for a run that it began: see `build`."""
    check_sources(config)
    model_folder = hub.tokenizer_folder(config.model)
    return _prepared(config, list(map(locate, requests(config.data))), model_folder, first_release)


def prepare_held_out(config: Config) -> tuple[PreparedData, TokenStore]:
    """With its store of held-out examples. The training data is read only if they are a share of it."""
    if not config.data.eval_path:
        prepared = prepare(config)
        assert prepared.tokens.eval
        return prepared, prepared.tokens.eval
    check_columns(config.data.columns)
    sources = held_out_sources(config.data)
    prepared = _prepared(config, sources, hub.tokenizer_folder(config.model))
    return prepared, prepared.tokens.train


def held_out_sources(data: Data) -> list[Located]:
    key, whole = (
        "eval_path" if data.eval_path else "path",
        data.model_copy(update={"path": data.path or data.eval_path}),
    )
    return [locate(request) for request in requests(whole) if request.key == key]


def locate(request: Request) -> Located:
    return (hub_sets.downloaded(request) or hub_sets.download(request)) if request.on_hub else locate_on_disk(request)


def _prepared(config: Config, sources: list[Located], model_folder: Path, first_release: bool = False) -> PreparedData:
    folder = _cache_entry(config, sources, model_folder, first_release)
    if not is_whole(folder):
        try:
            _build_once(folder, lambda draft: build(config, sources, model_folder, draft, first_release))
        except OSError as error:
            raise UserError(
                f"Cannot write the tokens to {folder.parent}: {error.strerror or error}. "
                "Set SHARDWISE_CACHE to a folder with room that every node can read."
            ) from None
    prepared = PreparedData.open(folder)
    for warning in [located.note for located in sources if located.note] + prepared.summary.warnings:
        log.warning(warning)
    return replace(prepared, commits={each.request.source.path: each.commit for each in sources if each.commit})


def check_sources(config: Config) -> None:
    """Refuses the mistakes that can be found without reading any data or using the network."""
    check_columns(config.data.columns)
    for request in requests(config.data):
        if not request.on_hub:
            locate_on_disk(request)
    if config.model.chat_template:
        read_template(config.model.chat_template)


def is_prepared(config: Config) -> bool:
    found = _at_hand(config)
    sources = [located for located in found if located]
    return len(sources) == len(found) and is_whole(_cache_entry(config, sources, hub.tokenizer_folder(config.model)))


def source_bytes(config: Config) -> int:
    """The size of the input files as stored. A Hub data set counts once it has been downloaded."""
    return sum(file.stat().st_size for located in _at_hand(config) if located for file in located.files)


def source_files(config: Config) -> list[Path]:
    """The user's files that the tokens are made from: the data on disk, the tokenizer and the template."""
    template = [Path(config.model.chat_template)] if config.model.chat_template else []
    return [*files_on_disk(config.data), *_model_files(config, hub.tokenizer_folder(config.model)), *template]


def sources_fingerprint(config: Config) -> str:
    """Of what the tokens are made from, wherever that lies and whichever version reads it."""
    entries = [
        [each.key, each.source.model_dump(exclude_none=True, exclude=None if each.on_hub else {"path"})]
        + ([] if each.on_hub else [len(locate_on_disk(each).files)])
        for each in requests(config.data)
    ]
    contents = [_identity(file) for file in source_files(config)]
    return hashlib.sha256(json.dumps([entries, contents], sort_keys=True).encode()).hexdigest()[:16]


def _at_hand(config: Config) -> list[Located | None]:
    return [hub_sets.downloaded(each) if each.on_hub else locate_on_disk(each) for each in requests(config.data)]


def _model_files(config: Config, base: Path) -> list[Path]:
    return _files_in(base) + (_files_in(Path(config.model.adapter)) if config.model.adapter else [])


def _files_in(folder: Path) -> list[Path]:
    found = {
        file for pattern in (*_MODEL_FILES, *PROCESSOR_TEMPLATES) for file in folder.glob(pattern) if file.is_file()
    }
    return sorted(found.union(folder.glob("additional_chat_templates/*.jinja")))


def _cache_entry(config: Config, sources: list[Located], model_folder: Path, first_release: bool = False) -> Path:
    code = Path(__file__).parent
    inputs = {
        "settings": [config.data.model_dump(), config.objective.spec.rows, config.model.new_tokens],
        "data": [[(str(file), _identity(file)) for file in located.files] for located in sources],
        "model": [(file.name, _identity(file)) for file in _model_files(config, model_folder)],
        "first_release": first_release,
        "template": config.model.chat_template and read_template(config.model.chat_template),
        "code": [
            _identity(file) for file in sorted([*code.rglob("*.py"), *code.glob("*.jinja"), Path(tokenizer.__file__)])
        ],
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


def _build_once(folder: Path, write: Callable[[Path], Summary]) -> None:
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
        if is_whole(folder):
            return
        shutil.rmtree(draft, ignore_errors=True)  # left by a command that was killed
        log.info("Tokenising the data. This happens once.")
        seal(draft, write(draft))
        if not is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release()
