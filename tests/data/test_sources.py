import csv
import gzip
import io
import json
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.config.schema.data import Columns
from shardwise.config.validate import read_config
from shardwise.data.prepare import check_sources, is_prepared, source_bytes
from shardwise.data.rows import MAX_ROW_CHARACTERS, Notes
from shardwise.data.sources import json_rows
from shardwise.data.sources.read import read_rows
from shardwise.errors import UserError
from tests.data.toys import chat, jsonl, suggested, texts, trained, warned

PAIRS = [("Café, or “thé”?", 'Say "both";\nthen go.'), ("Missing?", "NA"), ("None?", "null"), ("Price?", "3.10")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CLEAN = jsonl(*ROWS)


def table(rows=PAIRS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


def parquet(rows):
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), stream)
    return stream.getvalue()


def answers(prepared):
    return [span.removesuffix("<|im_end|>") for [span] in trained(prepared)]


def pair(answer):
    return jsonl({"question": "q", "answer": answer})


SAVED = {
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "utf16.jsonl": CLEAN.encode("utf-16"),
    "utf16_no_bom.jsonl": CLEAN.encode("utf-16-be"),
    "windows.jsonl": CLEAN.encode("cp1252"),
    "crlf_and_blanks.jsonl": CLEAN.replace("\n", "\r\n \r\n"),
    "lines.json": CLEAN,
    "lines.txt": CLEAN,
    "no_suffix": CLEAN,
    "array.jsonl": json.dumps(ROWS),
    "pretty_array.json": json.dumps(ROWS, indent=2),
    "pretty_objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({key: {str(i): row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]}),
    "number.jsonl": CLEAN.replace('"3.10"', "3.10"),
    "packed.jsonl.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "plain.csv": table(),
    "CAPITALS.CSV": table(header=(" Question", "ANSWER ")),
    "excel.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "windows.csv": table(delimiter=";").encode("cp1252"),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Our questions, 2024\n\n" + table(),
    "padded_title.csv": "Questions;\n;\n" + table(delimiter=";") + ";\n",
    "blank_rows.csv": table([row for each in PAIRS for row in (each, (), ("", ""))]),
    "index.csv": table([(index, *each, "") for index, each in enumerate(PAIRS)], ("", "question", "answer", "")),
    "joined.csv": table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
    "tabs.tsv": table(delimiter="\t"),
    "unicode_text.txt": table(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(table().encode("utf-16"), mtime=0),
    "columns.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_tokens_however_it_was_saved(bench, name):
    prepared = bench.prepare(SAVED[name], name=name)
    assert answers(prepared) == [answer for _, answer in PAIRS]
    assert prepared.fingerprint == bench.prepare(CLEAN).fingerprint


def test_quotes_in_a_tsv_that_a_script_wrote_are_text(bench):
    prepared = bench.prepare('question\tanswer\nWho?\t"Me," he said\nSize?\t"5\n', name="a.tsv")
    assert answers(prepared) == ['"Me," he said', '"5']


def test_a_table_without_a_header_keeps_its_first_row(bench):
    content = table(header=None)
    message = bench.refusal(content, name="a.csv")
    assert "no header" in message
    assert bench.prepare(content, *suggested(message, 2), name="a.csv").fingerprint == bench.prepare(CLEAN).fingerprint


def test_a_title_above_columns_of_the_users_own(bench):
    content = "Export\n" + table(header=("de", "fr"), delimiter=";")
    prepared = bench.prepare(content, *suggested(bench.refusal(content, name="a.csv"), 2), name="a.csv")
    assert prepared.fingerprint == bench.prepare(CLEAN).fingerprint
    assert "'Export', above the table" in warned(prepared)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", CLEAN + '{"question": "a", "answer": "b"\n' + CLEAN, "line 5: not valid JSON"),
        ("a.jsonl", CLEAN + '{"question": "a", "ans', "line 5: not valid JSON"),
        ("a.jsonl", CLEAN + '{"question": "a", "answer": "b", "answer": "c"}', "line 5: the key 'answer' has two"),
        ("a.json", json.dumps(ROWS)[:-1], "never closed"),
        ("a.json", "[1, 2]", "line 1: a row must be an object"),
        ("a.jsonl", "", "nothing to train on"),
        ("a.jsonl", '{"text":' + "[" * 100_000, "line 1: the row is nested deeper"),
        ("a.csv", table() + "One, two,three\n", "line 7: 3 cells"),
        ("a.csv", table() + 'a,"open\nb,c\n', "line 7: a quote is not closed"),
        ("a.csv", table() + "Only a question\n", "line 7"),
        ("a.csv", table(header=("answer", "answer")), "two columns"),
        ("a.csv", table().encode() + "é,b\n".encode("cp1252"), "line 7: not UTF-8"),
        ("a.csv", "question,answer\nПривет,Здравствуйте\n".encode("cp1251"), "line 2: not UTF-8"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
        ("a.parquet", parquet(ROWS)[:-20], "cannot be read as Parquet"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.dat", "words", "cannot tell its format"),
    ],
    ids=lambda value: value if isinstance(value, str) and 0 < len(value) < 40 and value.isprintable() else "content",
)
def test_a_broken_file_is_named(bench, name, content, cause):
    message = bench.refusal(content, name=name)
    assert name in message
    assert cause in message


@pytest.mark.parametrize(("name", "start", "end"), [("a.jsonl", '{"text": "', '"}'), ("a.csv", "text\n", "")])
def test_a_row_over_the_limit_is_refused(bench, name, start, end):
    assert "larger than the limit" in bench.refusal(start + "x" * (MAX_ROW_CHARACTERS + 1) + end, name=name)


def test_a_folder_and_a_glob_are_read_in_natural_order(bench, caplog):
    for name, answer in (("part10.jsonl", "c"), ("part2.jsonl", "b"), ("part1.jsonl", "a"), (".hidden.jsonl", "x")):
        bench.write(f"set/{name}", pair(answer))
    bench.write("set/README.md", "About")
    bench.write("set/more.xlsx", "?")
    assert answers(bench.prepare_path(bench.folder / "set")) == ["a", "b", "c"]
    assert "does not include more.xlsx" in caplog.text
    assert answers(bench.prepare_path(bench.folder / "set/part?.jsonl")) == ["a", "b"]


def test_a_folders_test_file_is_not_trained_on(bench):
    bench.write("set/train.jsonl", pair("a"))
    bench.write("set/test.jsonl", pair("b") + pair("c"))
    prepared = bench.prepare_path(bench.folder / "set", f"data.eval_path={bench.folder / 'set'}")
    assert (answers(prepared), len(prepared.tokens.eval)) == (["a"], 2)


def test_weights_repeat_and_thin_out_sources(bench):
    first, second = bench.write("a.jsonl", pair("a")), bench.write("b.jsonl", "".join(map(pair, "wxyz")))
    mixture = f"[{{path: {first}, weight: 3}}, {{path: {second}, weight: 0.5}}]"
    config, prepared = bench.config(mixture), bench.prepare_path(mixture)
    assert answers(prepared)[:3] == ["a"] * 3
    assert len(set(answers(prepared)[3:]) & set("wxyz")) == 2
    assert (prepared.summary.examples, prepared.summary.duplicates) == (5, 0)
    assert read_config(bench.write("config.yaml", config.to_yaml())) == config
    assert answers(bench.prepare_path(f"[{second},{first}]")) == list("wxyza")


def test_a_missing_file_is_found_without_reading(bench):
    bench.write("train.jsonl", "")
    with pytest.raises(UserError, match=r"no such file or folder. Did you mean train\.jsonl"):
        check_sources(bench.config(bench.folder / "trian.jsonl"))
    with pytest.raises(UserError, match=r"data\.eval_path=absent\.csv: no such file"):
        check_sources(bench.config(bench.folder / "train.jsonl", "data.eval_path=absent.csv"))


def test_save_to_disk_with_splits_and_class_labels(bench):
    from datasets import ClassLabel, Dataset, DatasetDict

    rows = Dataset.from_dict({"question": ["a", "b"], "answer": [1, 0]})
    rows = rows.cast_column("answer", ClassLabel(names=["no", "yes"]))
    DatasetDict(train=rows, extra=rows.select([1])).save_to_disk(bench.folder / "set")
    assert answers(bench.prepare_path(bench.folder / "set")) == ["yes", "no"]
    assert answers(bench.prepare_path(bench.folder / "set", "data.split=extra")) == ["no"]
    assert answers(bench.prepare_path(bench.folder / "set/train/*.arrow")) == ["yes", "no"]


def test_arrows_padding_of_messages_changes_nothing(bench):
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": 1}, {"b": "x"})]
    rows = [{"messages": [*chat("q"), {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    plain = suggested(bench.refusal(jsonl(*rows)), 1)
    assert texts(bench.prepare(parquet(rows), *plain, name="a.parquet")) == texts(bench.prepare(jsonl(*rows), *plain))


def test_a_hub_data_set_with_config_and_split(bench, monkeypatch):
    """`datasets` really loads the repository, but from a folder instead of the network."""
    import datasets
    import huggingface_hub

    card = "".join(
        f"- config_name: {name}\n  data_files:\n"
        + "".join(f"  - {{split: {split}, path: {name}-{split}.jsonl}}\n" for split in ("train", "test"))
        for name in ("main", "other")
    )
    repository = bench.write("repository/README.md", f"---\nconfigs:\n{card}---\n").parent
    for name in ("main-train", "main-test", "other-train", "other-test"):
        bench.write(f"repository/{name}.jsonl", pair(name))
    load, commit = datasets.load_dataset, SimpleNamespace(sha="1")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", lambda _, name: load(str(repository), name, cache_dir=bench.folder))
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda *_, **__: commit)

    config = bench.config("lab/sums", "data.config=other")
    assert (is_prepared(config), source_bytes(config)) == (False, 0)
    assert answers(bench.prepare_path("lab/sums", "data.config=other")) == ["other-train"]
    assert is_prepared(config)
    commit.sha = "2"
    assert not is_prepared(config)
    assert answers(bench.prepare_path("lab/sums", "data.config=main", "data.split=test")) == ["main-test"]
    with pytest.raises(UserError, match=r"'main', 'other'.*data\.config="):
        bench.prepare_path("lab/sums")
    with pytest.raises(UserError, match="has the splits train, test"):
        bench.prepare_path("lab/sums", "data.config=main", "data.split=dev")


CELLS = st.text(st.sampled_from('ab é中😀",;|\t\n\\{}[]'), min_size=1, max_size=12).filter(str.strip)
WRITERS = {
    "a.jsonl": lambda pairs: jsonl(*({"question": q, "answer": a} for q, a in pairs)),
    "a.json": lambda pairs: json.dumps([{"question": q, "answer": a} for q, a in pairs], indent=1),
    "comma.csv": table,
    "semicolon.csv": lambda pairs: "Title\n\n" + table(pairs, delimiter=";"),
    "a.tsv": lambda pairs: table(pairs, delimiter="\t"),
}


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    pairs=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=40),
    name=st.sampled_from(list(WRITERS)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    block=st.integers(1, 50),
)
def test_every_row_is_read_once_and_unchanged(tmp_path_factory, pairs, name, encoding, newline, block):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(WRITERS[name](pairs).replace("\n", newline).encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", block)  # so that rows straddle the reads
        rows = list(read_rows(path, Columns(), Notes()))
    assert [(row.fields["question"], row.fields["answer"]) for row in rows] == pairs
    if name == "a.jsonl":
        assert [row.where for row in rows] == [f"{path}, line {line}" for line in range(1, len(pairs) + 1)]
