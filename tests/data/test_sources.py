import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.config.schema.data import Columns
from shardwise.config.validate import read_config
from shardwise.data.prepare import check_sources
from shardwise.data.rows import MAX_ROW_CHARACTERS, Notes
from shardwise.data.sources import json_rows, text_files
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
    "no_line_breaks.jsonl": CLEAN.replace("\n", ""),
    "pretty_array.json": json.dumps(ROWS, indent=2),
    "pretty_objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({key: {str(i): row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]}),
    "number.jsonl": CLEAN.replace('"3.10"', "3.10"),
    "packed.jsonl.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "packed.jsonl.bz2": bz2.compress(CLEAN.encode()),
    "packed.jsonl.xz": lzma.compress(CLEAN.encode(), preset=0),
    "packed.jsonl.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "packed_in_secret.jsonl": gzip.compress(CLEAN.encode(), mtime=0),
    "unpacked_by_a_browser.jsonl.gz": CLEAN,
    "utf32.jsonl": CLEAN.encode("utf-32"),
    "fenced.jsonl": f"```jsonl\n{CLEAN}```\n",
    "fenced.csv": f"```csv\n{table()}```\n",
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
    assert len(set(map(prepared.tokens.train.origin, range(len(PAIRS))))) == len(PAIRS)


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
        ("a.json", json.dumps([*ROWS, {"question": "a"}]), "line 1, row 5: "),
        ("a.json", json.dumps([*ROWS, 1]), "line 1, row 5: a row must be an object"),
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
        ("a.jsonl.zst", SAVED["packed.jsonl.zst"][:-12], "cut short"),
        ("a.jsonl.xz", SAVED["packed.jsonl.xz"][:30] + bytes(40), "damaged"),
        ("a.txt", bytes(range(256)) + bytes(64), "not a text file"),
        ("a.txt", b"Some words. " * 50 + bytes(100), "not a text file"),
        ("a.tsv", 'question\tanswer\n"Stop, he said\ta\nb\tc\nA nail of 2"\td\n', 'line 2: the quote (")'),
        ("a.tsv", 'question\tanswer\na\t"Stop\nb\tA nail of 2"\n', 'line 2: the quote (")'),
        ("a.csv", 'question,answer\n"Stop,a\nb,c\nA nail of 2",d\n', 'line 2: the quote (")'),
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


def test_a_parquet_row_over_the_limit_is_refused_by_its_footer(bench, monkeypatch):
    monkeypatch.setattr("shardwise.data.sources.arrow.MAX_ROW_CHARACTERS", 10_000)
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *_, **__: pytest.fail("it was unpacked"))
    assert "larger than the limit" in bench.refusal(parquet([{"text": "x" * 30_000}]), name="a.parquet")


def test_a_compressed_bomb_is_refused_before_its_first_row(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "ALWAYS_UNPACKED_BYTES", 1 << 20)
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress("é".encode() * (1 << 20), mtime=0))
    with pytest.raises(UserError, match="limit of 200 times its size"):
        next(read_rows(path, Columns(), Notes()))


@pytest.mark.parametrize(
    ("separator", "cell"), [("\t", "def f():\n\treturn 1"), (",", "Dear all\nyes, do\nso, then"), (",", "Sum:\n1,000")]
)
def test_lines_in_a_quoted_cell_are_one_row(tmp_path, separator, cell):
    (path := tmp_path / "a.csv").write_text(table([("q", cell)], delimiter=separator))
    assert [row.fields["answer"] for row in read_rows(path, Columns(), Notes())] == [cell]


def test_an_array_longer_than_a_rows_limit_keeps_its_numbers_and_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 40)
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
    spelled = ["3.10", "1e5", "0.0000001"] * 5
    (path := tmp_path / "a.json").write_text("[\n" + "".join(f'{{"a": {n}, "b": NaN}},\n' for n in spelled) + "]")
    rows = list(read_rows(path, Columns(), Notes()))
    assert [(row.fields["a"].text, row.fields["b"]) for row in rows] == [(n, None) for n in spelled]
    assert rows[-1].where == f"{path}, line 16"


TURKISH = [("Işık yanıyor mu?", "Hayır, değil.")]


def test_the_warning_about_a_guessed_character_set_names_the_setting(bench):
    content = table(TURKISH).encode("cp1254")
    assert "data.encoding" in warned(bench.prepare(content, name="a.csv"))
    prepared = bench.prepare(content, "data.encoding=windows-1254", name="a.csv")
    assert (answers(prepared), warned(prepared)) == (["Hayır, değil."], "")


def test_a_utf8_file_beside_one_in_another_character_set_is_read_as_utf8(bench):
    held_out = bench.write("b.csv", table([("Ne?", "Çay.")]))
    settings = ("data.encoding=cp1254", f"data.eval_path={held_out}")
    prepared = bench.prepare(table(TURKISH).encode("cp1254"), *settings, name="a.csv")
    assert prepared.tokens.eval.fingerprint() == bench.prepare_path(held_out).tokens.train.fingerprint()
    assert "b.csv is utf-8" in warned(prepared)


def test_an_entry_has_its_own_character_set(bench):
    first = bench.write("a.csv", table([("何?", "お茶")]).encode("shift_jis"))
    second = bench.write("b.csv", table(TURKISH).encode("cp1254"))
    prepared = bench.prepare_path(f"[{{path: {first}, encoding: sjis}}, {second}]", "data.encoding=cp1254")
    assert answers(prepared) == ["お茶", "Hayır, değil."]


@pytest.mark.parametrize("name", ["turkish", "base64", ""])
def test_an_unknown_character_set_is_refused(bench, name):
    with pytest.raises(UserError, match="no such character set"):
        bench.config("a.csv", f"data.encoding='{name}'")


def test_an_accent_far_into_a_windows_file_is_read(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(table([("q", "a" * 99)] * 11_000 + [("q", "½ °C")]).encode("cp1252"))
    assert list(read_rows(path, Columns(), Notes()))[-1].fields["answer"] == "½ °C"


def test_entries_dump_as_they_did_before_their_later_keys(bench):
    learned = bench.config("[lab/a, {path: lab/b, revision: v1}]").learned()["data.path"]
    usual = {"weight": 1.0, "config": None, "split": None}
    assert learned == [{"path": "lab/a"} | usual, {"path": "lab/b", "revision": "v1"} | usual]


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


def arrow_rows(path, rows):
    pq.write_table(rows, path)
    return [row.fields for row in read_rows(path, Columns(), Notes())]


def test_only_the_nulls_that_arrow_filled_in_are_dropped(tmp_path):
    tools = json.dumps([{"name": "give", "parameters": {"required": ["to"]}}, {"name": "look", "parameters": {}}])
    calls = [{"name": "give", "arguments": {"to": None}}, {"name": "look", "arguments": {"at": 1}}]
    rows = [{"tools": tools, "calls": [None, call]} for call in calls]
    assert arrow_rows(tmp_path / "a.parquet", pa.Table.from_pylist(rows)) == rows


def test_a_null_in_a_map_or_in_stored_json_is_the_users_own(tmp_path):
    as_json = pa.array(['{"to": null}', '"Hi"'], pa.json_())
    columns = {
        "map": pa.array([{"to": None}], pa.map_(pa.string(), pa.string())),
        "json": pa.ListArray.from_arrays([0, 2], as_json),
    }
    assert arrow_rows(tmp_path / "a.parquet", pa.table(columns)) == [
        {"map": {"to": None}, "json": [{"to": None}, "Hi"]}
    ]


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
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    block=st.integers(1, 50),
)
def test_every_row_is_read_once_and_unchanged(tmp_path_factory, pairs, name, encoding, newline, block):
    path, pairs = tmp_path_factory.getbasetemp() / name, [('"', "shows that cells are quoted"), *pairs]
    path.write_bytes(WRITERS[name](pairs).replace("\n", newline).encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", block)  # so that rows straddle the reads
        patch.setattr(json_rows, "MAX_ROW_CHARACTERS", 400)
        rows = list(read_rows(path, Columns(), Notes()))
    assert [(row.fields["question"], row.fields["answer"]) for row in rows] == pairs
    if name == "a.jsonl":
        assert [row.where for row in rows] == [f"{path}, line {line}" for line in range(1, len(pairs) + 1)]
