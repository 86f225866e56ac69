import errno
import fcntl
import gzip
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwise.data import cache, counting, order, shard_file, store, tokenise
from shardwise.data.assemble import build
from shardwise.data.prepare import is_prepared, locate, prepare, shard_count, sources_fingerprint, tokenise_shards
from shardwise.data.selection import held_out_keys
from shardwise.data.shard_file import Shard
from shardwise.data.shards import SIZE_VARIABLE, Shards
from shardwise.data.sources.request import requests
from shardwise.errors import UserError
from tests.data.toys import jsonl


def token_rows(count, start=0):
    return [
        {"input_ids": [3 + index // 90, 3 + index % 90, *[5] * (index % 7)]} for index in range(start, start + count)
    ]


@pytest.fixture
def corpus(bench, monkeypatch):
    """Ready tokens in ten shards, for a model with no tokenizer."""
    bench.model = bench.write("bare/config.json", json.dumps({"vocab_size": 10**6})).parent
    path = bench.write("corpus.jsonl", jsonl(*token_rows(300)))
    monkeypatch.setenv(SIZE_VARIABLE, str(path.stat().st_size // 10 + 1))
    return bench.config(path)


def finished(bench):
    return {path: path.stat().st_mtime_ns for path in bench.folder.glob("cache/data/*.shards/*.shard")}


def files_of(prepared):
    files = (path for path in prepared.folder.rglob("*") if path.is_file())
    return {str(path.relative_to(prepared.folder)): path.read_bytes() for path in files}


def unsharded(bench, config, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(SIZE_VARIABLE, str(1 << 30))
        patch.setenv("SHARDWISE_CACHE", str(bench.folder / "other-cache"))
        return files_of(prepare(config))


def made(monkeypatch):
    """The shards that are written from now on."""
    pieces, write = [], Shards._write
    monkeypatch.setattr(Shards, "_write", lambda self, piece, bar: pieces.append(piece) or write(self, piece, bar))
    return pieces


@pytest.mark.parametrize(
    "settings",
    [
        ["data.eval_fraction=0.2"],
        ["data.eval_path=[{path: chat.csv, weight: 1.5}, many]", "data.max_length=70", "data.overflow=drop"],
    ],
)
def test_cuts_and_tasks_change_no_byte(bench, monkeypatch, settings):
    monkeypatch.chdir(bench.folder)
    chats = [{"prompt": f"Q{index % 150}", "completion": "A" * (index % 30)} for index in range(300)]
    bench.write("chat.json", json.dumps(chats[:60], indent=1))
    bench.write("chat.jsonl.gz", gzip.compress(jsonl(*chats[:90]).encode()))
    bench.write("chat.csv", "Title\nprompt,completion\n" + "".join(f'Q{n},"{"a" * 99}\n{n}"\n' for n in range(99)))
    pq.write_table(pa.Table.from_pylist(chats), "chat.parquet")
    for number in range(9):
        bench.write(f"many/{number}.jsonl", jsonl(*({"text": f"{number} words " * n} for n in range(1, 2 * number))))
    paths = "[{path: chat.json, weight: 2.5}, {path: chat.jsonl.gz, weight: 0.3}, chat.csv, chat.parquet, many]"
    config = bench.config(paths, *settings)
    expected = unsharded(bench, config, monkeypatch)
    monkeypatch.setenv(SIZE_VARIABLE, "700")
    monkeypatch.setattr(counting, "_AT_ONCE", 50)
    monkeypatch.setattr(shard_file, "_BLOCK_TOKENS", 100)
    for task in (6, 1, 3, 4):
        tokenise_shards(config, task, 7)
    left, pieces = shard_count(config) - len(finished(bench)), made(monkeypatch)
    assert files_of(prepare(config)) == expected
    assert 10 < len(pieces) == left < shard_count(config) / 2
    tokenise_shards(config, 0, 7)
    assert not list(bench.folder.glob("cache/data/*.shards"))


def test_more_tasks_than_shards_make_each_once(bench, corpus, monkeypatch):
    pieces = made(monkeypatch)
    for task in range(13):
        tokenise_shards(corpus, task, 13)
    assert (shard_count(corpus), len(pieces), len(finished(bench)), is_prepared(corpus)) == (10, 10, 10, False)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_commands_at_once_need_no_flock(bench, corpus, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    expected = unsharded(bench, corpus, monkeypatch)
    monkeypatch.setattr(fcntl, "flock", refuse)
    with ThreadPoolExecutor(3) as pool:
        assert [files_of(each) for each in list(pool.map(prepare, [corpus] * 3))] == [expected] * 3


def test_mending_one_file_keeps_the_shards_of_the_others(bench, corpus, monkeypatch):
    bench.write("parts/1.jsonl", jsonl(*token_rows(300)))
    bench.write("parts/2.jsonl", jsonl(*token_rows(3)) + "{broken\n")
    with pytest.raises(UserError, match=r"2\.jsonl, line 4"):
        bench.prepare_path(bench.folder / "parts")
    bench.write("parts/2.jsonl", jsonl(*token_rows(3)))
    pieces = made(monkeypatch)
    assert (bench.prepare_path(bench.folder / "parts").summary.examples, len(pieces)) == (303, 1)


@pytest.mark.parametrize("damage", ["cut short", "foreign code", "cut elsewhere"])
def test_a_shard_that_cannot_be_trusted_is_made_again(bench, corpus, monkeypatch, damage):
    tokenise_shards(corpus, 4, 10)
    [path] = finished(bench)
    shard = Shard.read(path)
    shard.first_row += 1
    with path.open("wb") as file:
        if damage == "cut elsewhere":
            shard.finish(file)
        file.write(pickle.dumps(os.getpid) + bytes(8) if damage == "foreign code" else b"")
    with pytest.raises(UserError, match=r"have been removed\. Repeat the command"):
        prepare(corpus)
    assert files_of(prepare(corpus)) == unsharded(bench, corpus, monkeypatch)


@pytest.mark.system
def test_a_full_disk_is_named_and_loses_no_finished_shard(bench, corpus, monkeypatch):
    expected, disk = unsharded(bench, corpus, monkeypatch), bench.folder / "cache"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small disk")
    try:
        kept = []
        for kib in range(12, 400, 4):  # so it fills up at every file in turn
            subprocess.run(["mount", "-o", f"remount,size={kib}k", disk], check=True)
            try:
                assert files_of(prepare(corpus)) == expected
                break
            except UserError as error:
                assert "No space left on device. The finished shards are kept" in str(error)
                kept.append(finished(bench))
        assert is_prepared(corpus)
        assert all(before.items() <= after.items() for before, after in pairwise(kept))
        assert {len(each) for each in kept} >= {3, 7, 10}
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


KILLED = """
import os, signal, sys
from shardwise.config import compose
from shardwise.data.prepare import prepare

config, touched = compose(None, sys.argv[1:]), 0

def die_at_a_file(event, arguments):
    global touched
    if event in ("open", "os.rename", "os.remove", "os.mkdir") and "/cache/" in str(arguments[0]):
        if (touched := touched + 1) == limit:
            os.kill(os.getpid(), signal.SIGKILL)

for limit in range(3, 10_000, 4):
    if not (child := os.fork()):
        sys.addaudithook(die_at_a_file)
        prepare(config)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        print(limit // 4)
        sys.exit(status)
"""


@pytest.mark.slow
def test_kills_all_along_the_way_change_nothing(bench, corpus, monkeypatch):
    settings = [f"model.name={bench.model}", f"data.path={corpus.data.path}", "data.eval_fraction=0.1"]
    kills = subprocess.run([sys.executable, "-c", KILLED, *settings], check=True, capture_output=True, timeout=300)
    config = bench.config(corpus.data.path, settings[-1])
    assert int(kills.stdout) > 30 and is_prepared(config)
    assert files_of(prepare(config)) == unsharded(bench, config, monkeypatch)


def test_the_join_takes_no_more_memory_for_more_rows(bench, corpus, monkeypatch):
    for module, name in ((counting, "_AT_ONCE"), (order, "MOST_TABLED"), (store, "_BLOCK")):
        monkeypatch.setattr(module, name, 500)
    monkeypatch.setattr(tokenise, "_process_count", lambda: 1)
    monkeypatch.setenv(SIZE_VARIABLE, "20000")
    peaks = []
    for count in (2_000, 2_000, 12_000):  # the first imports what it needs
        path = bench.write(f"{len(peaks)}.jsonl", jsonl(*token_rows(count)))
        config = bench.config(f"[{{path: {path}, weight: 0.9}}]", f"data.eval_fraction={20 / count}")
        tokenise_shards(config, 0, 1)
        entry = cache.CacheEntry(config, [locate(*requests(config.data))], bench.model)
        assert entry.folder  # hashing has a buffer of its own
        tracemalloc.start()
        entry.build(partial(build, entry))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 4 * 10_000


@pytest.mark.parametrize("seed", range(30))
def test_the_lowest_keys_that_fit_are_held_out(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(counting, "_AT_ONCE", 5)
    draw = np.random.RandomState(seed)
    values = np.sort(draw.randint(-(2**63), 2**63, draw.randint(2, 25), dtype=np.int64))
    counts, expected = draw.randint(1, 6, len(values)) + seed % 3, []
    left = wanted = draw.randint(1, counts.sum() if seed % 2 else 4)
    for value, count in zip(values[:-1], counts[:-1], strict=True):
        if count <= left:
            expected, left = [*expected, value], left - count
    blocks = np.array_split(draw.permutation(np.repeat(values, counts)), 7)
    found = held_out_keys(counting.value_counts(blocks, tmp_path), wanted)
    assert found.tolist() == (expected or [values[counts.argmin()]])


def test_many_small_files_are_not_read_to_start_a_run(bench, corpus, monkeypatch):
    hashed = sources_fingerprint(corpus)
    monkeypatch.setattr(cache, "_HASHED_IN_ALL", 100)
    assert sources_fingerprint(corpus, tabled=True) == hashed != sources_fingerprint(corpus)


@pytest.mark.parametrize("settings", [[], ["data.split=train"]])
def test_a_task_reads_only_its_own_files(bench, corpus, settings):
    bench.write("parts/1.jsonl", jsonl(*({"url": f"page{n}"} | row for n, row in enumerate(token_rows(20)))))
    bench.write("parts/2.jsonl", "{broken\n" * 80)
    tokenise_shards(bench.config(bench.folder / "parts", *settings), 0, 2)
    assert [Shard.read(path).stats.kept for path in finished(bench)] == [20]
