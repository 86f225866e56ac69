"""From a config to its tokens: at once, or by several jobs that each make some shards."""

import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path

from shardwise.config import Config
from shardwise.config.schema.data import Data
from shardwise.data.assemble import build
from shardwise.data.cache import CacheEntry, identities, model_files
from shardwise.data.formats.convert import check_columns
from shardwise.data.prepared import PreparedData, is_whole
from shardwise.data.shards import Shards, file_ranges
from shardwise.data.sources import hub_sets
from shardwise.data.sources.locate import Located, files_on_disk, locate_on_disk
from shardwise.data.sources.request import Request, requests
from shardwise.data.store import Reading, TokenStore
from shardwise.stored import hub
from shardwise.stored.tokenizer import read_template

log = logging.getLogger(__name__)


def prepare(config: Config, first_release: bool = False, tabled: bool = False) -> PreparedData:
    """Makes the shards that are missing, and joins them. The flags are for earlier runs: see `CacheEntry`."""
    return _prepared(_entry(config, first_release, tabled))


def shard_count(config: Config) -> int:
    """From the files' sizes alone."""
    return sum(len(file_ranges(_sizes(request))) for request in requests(config.data))


def tokenise_shards(config: Config, task: int, tasks: int) -> None:
    """The share of one of several jobs, which count from 0. It needs no network after `download_sources`."""
    entry = _entry(config)
    if not is_whole(entry.folder):
        shards = Shards(entry)
        pieces = [piece for located in entry.sources for piece in shards.of(located)]
        with entry.writing():
            shards.make(pieces[task * len(pieces) // tasks : (task + 1) * len(pieces) // tasks])


def download_sources(config: Config) -> None:
    """The files of the Hub's data sets, and the tokenizer. Nothing is converted or read."""
    _entry(config)


def prepare_held_out(config: Config) -> tuple[PreparedData, TokenStore]:
    """With its store of held-out examples. The training data is read only if they are a share of it."""
    if not config.data.eval_path:
        prepared = prepare(config)
        assert prepared.tokens.eval
        return prepared, prepared.tokens.eval
    check_columns(config.data.columns)
    sources = held_out_sources(config.data)
    prepared = _prepared(CacheEntry(config, sources, hub.tokenizer_folder(config.model)))
    return prepared, prepared.tokens.train


def held_out_sources(data: Data) -> list[Located]:
    key, whole = (
        "eval_path" if data.eval_path else "path",
        data.model_copy(update={"path": data.path or data.eval_path}),
    )
    return [locate(request) for request in requests(whole) if request.key == key]


def locate(request: Request) -> Located:
    return (hub_sets.downloaded(request) or hub_sets.download(request)) if request.on_hub else locate_on_disk(request)


def _entry(config: Config, first_release: bool = False, tabled: bool = False) -> CacheEntry:
    check_sources(config)
    model_folder = hub.tokenizer_folder(config.model)
    return CacheEntry(config, list(map(locate, requests(config.data))), model_folder, first_release, tabled)


def _prepared(entry: CacheEntry) -> PreparedData:
    sources = entry.sources
    if not is_whole(entry.folder):
        entry.build(lambda draft: build(entry, draft))
    prepared = PreparedData.open(entry.folder, Reading(entry.config.data.max_length, entry.tabled))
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
    return len(sources) == len(found) and is_whole(
        CacheEntry(config, sources, hub.tokenizer_folder(config.model)).folder
    )


def source_bytes(config: Config) -> int:
    """The size of the input files as stored. Those on the Hub are not downloaded for it."""
    return sum(sum(_sizes(request)) for request in requests(config.data))


def source_files(config: Config) -> list[Path]:
    """The user's files that the tokens are made from: the data on disk, the tokenizer and the template."""
    template = [Path(config.model.chat_template)] if config.model.chat_template else []
    return [*files_on_disk(config.data), *model_files(config, hub.tokenizer_folder(config.model)), *template]


def sources_fingerprint(config: Config, tabled: bool = False) -> str:
    """Of what the tokens are made from, wherever that lies and whichever version reads it.

    When the orders were `tabled`, small files were hashed however many there were.
    """
    entries = [
        [each.key, each.source.model_dump(exclude_none=True, exclude=None if each.on_hub else {"path"})]
        + ([] if each.on_hub else [len(locate_on_disk(each).files)])
        for each in requests(config.data)
    ]
    contents = identities(source_files(config), however_many=tabled)
    return hashlib.sha256(json.dumps([entries, contents], sort_keys=True).encode()).hexdigest()[:16]


def _at_hand(config: Config) -> list[Located | None]:
    return [hub_sets.downloaded(each) if each.on_hub else locate_on_disk(each) for each in requests(config.data)]


def _sizes(request: Request) -> list[int]:
    located = hub_sets.downloaded(request) if request.on_hub else locate_on_disk(request)
    return [file.stat().st_size for file in located.files] if located else hub_sets.listed_sizes(request)
