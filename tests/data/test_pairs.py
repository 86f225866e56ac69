"""Preference pairs, verdicts and weights, in the layouts that people have them in."""

import csv
import io
import json

import pytest

from shardwise.data.store import IS_GOOD
from tests.data.toys import BAD, chat, jsonl, texts, trained, warned

END = "<|im_end|>"
ASKED = chat("Hi", "Hello", "Two and two?", system="Be brief.")
GOOD, WORSE = ({"role": "assistant", "content": text} for text in ("Four", BAD))
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in ASKED[1:]]
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Two and two?\n\nAssistant:"
SYSTEM = {"system": "Be brief."}
WHOLE = {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, WORSE]}
LAYOUTS = {
    "messages": {"prompt": ASKED, "chosen": [GOOD], "rejected": [WORSE]},
    "text replies": {"prompt": ASKED, "chosen": "Four", "rejected": BAD},
    "implied": WHOLE,
    "repeated": WHOLE | {"prompt": ASKED},
    "openai": {"input": {"messages": ASKED}, "preferred_output": [GOOD], "non_preferred_output": [WORSE]},
    "sharegpt": SYSTEM
    | {"conversations": SHAREGPT}
    | {side: {"from": "gpt", "value": text} for side, text in (("chosen", "Four"), ("rejected", BAD))},
    "ultrafeedback": WHOLE
    | {"prompt": "Hi", "prompt_id": "a", "messages": WHOLE["chosen"], "score_chosen": 9, "score_rejected": 1},
    "orca": SYSTEM | {"question": "Two and two?", "history": [["Hi", "Hello"]], "chosen": "Four", "rejected": BAD},
    "first orca": SYSTEM
    | {"question": "Two and two?", "history": [["Hi", "Hello"]], "chatgpt": "Four", "llama2-13b-chat": BAD},
    "hh": SYSTEM | {"chosen": f"{HH} Four", "rejected": f"{HH} {BAD}"},
    "hh with a prompt": SYSTEM | {"prompt": HH, "chosen": " Four", "rejected": f" {BAD}"},
}


def as_table(row):
    cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
    csv.writer(table := io.StringIO()).writerows([row, cells])
    return table.getvalue()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["data.jsonl", "data.csv"])
def test_every_layout_gives_the_same_tokens(bench, layout, name):
    row = LAYOUTS[layout]
    prepared = bench.prepare(as_table(row) if name.endswith("csv") else jsonl(row), "objective=dpo", name=name)
    assert trained(prepared) == [[f"Four{END}", f"{BAD}{END}"]]
    assert prepared.summary.captions == [["chosen", "rejected"]]
    assert "not trained on" not in warned(prepared)
    assert prepared.fingerprint == bench.prepare(jsonl(WHOLE), "objective=dpo", name="plain.jsonl").fingerprint


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sft_names_the_objective_that_fits(bench, layout):
    if layout == "ultrafeedback":  # its `messages` are the better side
        assert "objective=dpo" in warned(bench.prepare(jsonl(LAYOUTS[layout])))
    else:
        assert "objective=dpo" in bench.refusal(jsonl(LAYOUTS[layout]))


def test_columns_can_be_named(bench):
    names = ["data.columns.prompt=q", "data.columns.chosen=a.best", "data.columns.rejected=b"]
    prepared = bench.prepare(jsonl({"q": "Hi", "a": {"best": "Four"}, "b": BAD}), "objective=orpo", *names)
    assert trained(prepared) == [[f"Four{END}", f"{BAD}{END}"]]


def test_a_prompt_can_be_named_inside_openais_input(bench):
    named = bench.prepare(jsonl(LAYOUTS["openai"]), "objective=dpo", "data.columns.prompt=input.messages")
    assert named.fingerprint == bench.prepare(jsonl(WHOLE), "objective=dpo").fingerprint


def test_sides_of_several_turns_train_their_own_replies(bench):
    row = {"chosen": chat("Hi", "Hello", "More", "One", "More", "Two"), "rejected": chat("Hi", "Hello", "More", BAD)}
    assert trained(bench.prepare(jsonl(row), "objective=dpo")) == [[f"One{END}", f"Two{END}", f"{BAD}{END}"]]


def test_tools_reach_both_sides(bench):
    template = bench.write(
        "tools.jinja", "{{ tools | tojson if tools }}" + (bench.model / "chat_template.jinja").read_text()
    )
    tools = [{"type": "function", "function": {"name": "add_up", "parameters": {"type": "object", "properties": {}}}}]
    for row in (LAYOUTS["openai"] | {"input": {"messages": ASKED, "tools": tools}}, WHOLE | {"tools": tools}):
        (text,) = texts(bench.prepare(jsonl(row), "objective=dpo", f"model.chat_template={template}"))
        assert text.count("add_up") == 2


def test_raw_text_is_compared_from_where_it_parts(bench):
    prepared = bench.prepare(
        jsonl({"chosen": "The answer is four.", "rejected": "The answer is Paris."}), "objective=dpo"
    )
    assert trained(prepared) == [[" four.</s>", " Paris.</s>"]]


def test_pairs_that_teach_nothing_are_counted_and_dropped(bench):
    long, pair = "Paris is the capital. " * 30, {"prompt": "Hi", "chosen": "Four", "rejected": BAD}
    rows = [pair, pair | {"rejected": "Four"}, {"chosen": WHOLE["chosen"], "rejected": WHOLE["chosen"]}]
    rows += [pair | {"chosen": " "}, pair | {"rejected": None}, WHOLE | {"rejected": ASKED}, WHOLE | {"chosen": []}]
    rows += [pair | {"chosen": f"{long}a", "rejected": f"{long}b"}, pair | {"chosen": long}]
    rows += [{"chosen": chat("Hi", "Four"), "rejected": chat("Ho", BAD)}]
    prepared = bench.prepare(jsonl(*rows), "objective=dpo", "data.max_length=64", "data.overflow=truncate")
    summary, said = prepared.summary, warned(prepared)
    assert (summary.examples, summary.dropped, summary.truncated) == (2, 8, 1)
    assert "2 rows (first: " in next(line for line in said.splitlines() if "the sides are identical" in line)
    for reason in ("a side is empty", "truncation makes the sides identical", "the sides answer different prompts"):
        assert f"dropped, as {reason}" in said


def verdicts(prepared):
    store = prepared.tokens.train
    return [store.numbers(index)[IS_GOOD] for index in range(len(store))]


@pytest.mark.parametrize(
    ("good", "bad", "settings"),
    [
        ({"label": True}, {"label": False}, []),
        ({"label": "good", "note": "a"}, {"label": 0}, ["data.columns.ignore=note"]),
        ({"kto_tag": "TRUE"}, {"kto_tag": "FALSE"}, []),
        ({"stars": 5}, {"stars": 2}, ["data.columns.label=stars>=4"]),
    ],
)
def test_kto_learns_from_the_last_reply_of_good_and_bad_rows(bench, good, bad, settings):
    rows = [{"messages": [*ASKED, GOOD]} | good, {"prompt": "Hi", "completion": BAD} | bad]
    prepared = bench.prepare(jsonl(*rows), "objective=kto", *settings)
    assert trained(prepared) == [[f"Four{END}"], [f"{BAD}{END}"]]
    assert (verdicts(prepared), prepared.summary.captions) == ([1, 0], [["good"], ["bad"]])


def test_kto_splits_pairs_and_holds_them_out_whole(bench):
    rows = [{"prompt": f"Hi {number}", "chosen": "Four", "rejected": BAD} for number in range(8)]
    prepared = bench.prepare(jsonl(*rows), "objective=kto", "data.eval_fraction=0.25")
    assert (verdicts(prepared), len(prepared.tokens.eval), prepared.summary.good_examples) == ([1, 0] * 6, 4, 6)


@pytest.mark.parametrize(
    ("row", "settings", "said"),
    [
        ({}, "objective=dpo", "For single replies, set objective=sft"),
        ({"label": True}, "objective=simpo", "For single replies, set objective=kto"),
        ({"label": False}, "objective=sft", "objective=kto"),
        ({}, "objective=kto", "this row has no label"),
        ({"label": ""}, "objective=kto", "this row has no label"),
        ({"label": "maybe"}, "objective=kto", "neither yes nor no"),
        ({"label": True}, "objective=kto data.columns.label=stars>3", "this row has none"),
        ({}, "data.columns.weight=w", "data.columns.weight names 'w'"),
        ({"w": -1}, "data.columns.weight=w", "0 or more"),
        ({"w": "heavy"}, "data.columns.weight=w", "0 or more"),
    ],
)
def test_data_of_the_wrong_kind_is_refused(bench, row, settings, said):
    rows = [{"prompt": "Hi", "completion": BAD} | row, {"prompt": "Ho", "completion": "Four", "label": True}]
    assert said in bench.refusal(jsonl(*rows), *settings.split())


def test_weights_follow_their_examples_and_are_part_of_the_data(bench):
    def prepared(scale):
        rows = [{"prompt": f"{number}", "completion": "Four", "weight": number * scale} for number in range(1, 9)]
        return bench.prepare(jsonl(*rows), "data.columns.weight=weight", "data.eval_fraction=0.25")

    halves = prepared(0.5)
    for store in (halves.tokens.train, halves.tokens.eval):
        lines = [int(store.origin(index).rpartition(" ")[2]) for index in range(len(store))]
        assert [store.numbers(index) for index in range(len(store))] == [{".weight": line / 2} for line in lines]
    assert halves.fingerprint != prepared(1).fingerprint
