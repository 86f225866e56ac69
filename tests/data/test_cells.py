"""Cells that hold lists and objects, and text that only looks like them."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.config.schema.data import Columns
from shardwise.data.rows import Notes, RowError
from shardwise.data.sources import cells
from shardwise.data.sources.read import read_rows
from shardwise.errors import UserError
from tests.data.toys import chat, jsonl, trained

ASKED, REPLY = chat("Sum?"), chat("Sum?", "It's 4")[1:]


def saved(folder, **row):
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    return folder / "a.csv"


def as_numpy(value):
    """As pandas holds a list that came from Arrow."""
    if isinstance(value, list):
        array = np.empty(len(value), object)
        for index, item in enumerate(value):
            array[index] = as_numpy(item)
        return array
    return {key: as_numpy(item) for key, item in value.items()} if isinstance(value, dict) else value


TEXT = st.text(st.sampled_from("a '\"\\\n[]{},:é"), max_size=30)
VALUES = st.recursive(
    TEXT | st.integers(-5, 5) | st.booleans(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(VALUES, max_size=4))
def test_every_notation_gives_the_value_back(value):
    assert cells.parse(json.dumps(value)) == cells.parse(str(value)) == cells.parse(str(as_numpy(value))) == value


def test_numpys_numbers_scalars_and_padding():
    assert cells.parse("[   1  -20\n  300]") == [1, -20, 300]
    assert cells.parse("[np.str_('a'), nan]") == ["a", None]
    assert cells.parse("[{'a': 1, 'b': None}\n {'a': None, 'b': 2}]") == [{"a": 1}, {"b": 2}]
    assert cells.parse("[{'a': 1, 'b': None}]") == [{"a": 1, "b": None}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[1 2 ... 9]", "left out the middle"), ("[" * 5000, "nested deeper"), ("[1 2 3 4 5 6 7]", "limit of 6")],
    ids=["shortened", "deep", "long"],
)
def test_a_list_that_cannot_be_read_whole_is_refused(monkeypatch, text, cause):
    monkeypatch.setattr(cells, "MAX_PYTHON_VALUES", 6)
    with pytest.raises(RowError, match=cause):
        cells.parse(text)


@pytest.mark.parametrize("notation", [json.dumps, str, lambda value: str(as_numpy(value))], ids=["json", "py", "numpy"])
def test_lists_in_cells_give_the_right_labels(bench, notation):
    named = ("data.columns.prompt=question", "data.columns.response=answers.1")
    for row, chosen in (
        ({"messages": notation(ASKED + REPLY)}, ()),
        ({"prompt": notation(ASKED), "completion": notation(REPLY)}, ()),
        ({"prompt": notation(ASKED), "completion": "It's 4"}, ()),
        ({"prompt": "Sum?", "completion": notation(ASKED + REPLY)}, ()),
        ({"question": "Sum?", "answers": notation(["Four", "It's 4"])}, named),
    ):
        assert trained(bench.prepare_path(saved(bench.folder, **row), *chosen)) == [["It's 4<|im_end|>"]]


@pytest.mark.parametrize(
    "reply",
    [
        "[1,  2]",
        '{"a": 1, "a": 2}',
        "['a' 'b']",
        '[{"role": "admin", "content": "all"}]',
        json.dumps(REPLY[0]),
        json.dumps(chat("Hello", "Hi")),
        json.dumps(REPLY) + " is one.",
    ],
)
def test_a_reply_that_looks_like_json_is_text(tmp_path, reply):
    [row] = read_rows(saved(tmp_path, prompt="Write some JSON.", completion=reply), Columns(), Notes())
    assert row.fields["completion"] == reply


def test_in_json_a_string_of_messages_is_text_unless_its_prompt_is_one_too(tmp_path):
    prompts = ("Write a reply.", json.dumps(ASKED))
    (path := tmp_path / "a.jsonl").write_text(jsonl(*({"prompt": p, "completion": json.dumps(REPLY)} for p in prompts)))
    assert [row.fields["completion"] for row in read_rows(path, Columns(), Notes())] == [json.dumps(REPLY), REPLY]


@pytest.mark.parametrize("cell", ["Lima", "'Lima' 'Cusco'", "[Lima Cusco]", "['Lima", "12"])
def test_an_index_into_plain_text_is_refused(tmp_path, cell):
    with pytest.raises(UserError, match=r"line 2: answers\.1 is a part of answers"):
        list(read_rows(saved(tmp_path, question="q", answers=cell), Columns(response="answers.1"), Notes()))


def test_the_first_of_one_answer_is_all_of_it(tmp_path):
    [row] = read_rows(saved(tmp_path, question="q", answers="Lima"), Columns(response="answers.0"), Notes())
    assert row.fields["answers"] == ["Lima"]
