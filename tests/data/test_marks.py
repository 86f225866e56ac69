"""A reply that is marked as bad is never trained as a good one."""

import pytest

from tests.data.toys import BAD, chat, jsonl, texts, trained, warned

END = "<|im_end|>"
GOOD = [[f"Good{END}"]]


def marked(good, bad):
    return jsonl({"messages": chat("a", "Good")} | good, {"messages": chat("b", BAD)} | bad)


def corrected(first, second=None):
    messages = chat("a", BAD, "Sure?", "Good")
    return jsonl({"messages": [messages[0], messages[1] | first, messages[2], messages[3] | (second or {})]})


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("Label", "1", "-1"),
        ("label", "desirable", "undesirable"),
        ("thumbs_up", "Yes", "No"),
        ("isCorrect", True, False),
        ("approved", "yes", ""),
        ("feedback", "up", "down"),
        ("status", "approved", "rejected"),
        ("gut", True, False),
        ("gut", 1, 0),
        ("gut", None, False),
        ("mist", None, True),
        ("is_toxic", False, True),
        ("error_check", "pass", "fail"),
        ("test_passed", True, False),
        ("no_errors", True, False),
        ("not_helpful", False, True),
        ("is_correct_answer", 1, 0),
        ("richtig", "WAHR", "FALSCH"),
        ("rating", 5, 1),
        ("reward", 0.7, -0.2),
        ("judge_score", "9", "2.5"),
        ("rank", 1, 2),
        ("quality", "high", "low"),
        ("grade", 9, 2),
        ("status", "ok", "timeout"),
        ("source", "chosen", "rejected"),
        ("code_runs", True, False),
        ("exit_code", 0, 1),
        ("meta", '{"correct": true}', "{'correct': False}"),
        ("meta", {"eval": {"passed": True}}, {"eval": {"passed": False}}),
    ],
)
def test_a_column_that_marks_replies_is_refused_with_a_setting_that_keeps_the_good(bench, name, good, bad):
    message = bench.refusal(marked({name: good}, {name: bad}))
    assert "line 2" in message
    assert [trained(prepared) for prepared in bench.advised] == [GOOD]
    assert bench.advised[0].summary.dropped == 1


@pytest.mark.parametrize(
    ("content", "settings", "labels"),
    [
        (f"prompt,completion,label\na,Good,True\nb,{BAD},False\n", [], GOOD),
        (f"de,fr,ok\na,Good,TRUE\nb,{BAD},FALSE\n", ["data.columns.prompt=de", "data.columns.response=fr"], GOOD),
        (f"text,ok\nGood,true\n{BAD},false\n", ["data.columns.text=text"], [["Good</s>"]]),
        (jsonl({"instruction": "a", "instances": [{"output": "Good", "ok": 1}, {"output": BAD, "ok": 0}]}), [], GOOD),
        (
            jsonl(*({"prompt": "a", "output": {"text": text, "ok": text != BAD}} for text in ("Good", BAD))),
            ["data.columns.response=output.text"],
            GOOD,
        ),
        (marked({"ok": True, "score": 9}, {"ok": True, "score": 1}) + marked({"ok": False}, {"ok": False}), [], GOOD),
        (f"prompt,completion,use\na,Good,yes\nb,{BAD},no\nc,{BAD},unsure\n", [], GOOD),
        (marked({"weight": 2}, {"weight": -1}), [], GOOD),
        (corrected({"weight": 0}, {"weight": 0.5}), [], GOOD),
        (f"prompt,completion,failures\na,Good,0\nb,{BAD},1\nc,{BAD},9\n", [], GOOD),
        (marked({"chosen": True, "rejected": False}, {"chosen": False, "rejected": True}), [], GOOD),
    ],
    ids=[
        "table",
        "named columns",
        "raw text",
        "instances",
        "inside a column",
        "two marks",
        "a third answer",
        "a negative weight",
        "a fraction beside zero",
        "a count of faults",
        "no pair",
    ],
)
def test_marks_are_found_in_every_shape(bench, content, settings, labels):
    bench.refusal(content, *settings, name="data.jsonl" if content.startswith("{") else "data.csv")
    assert [trained(prepared) for prepared in bench.advised] == [labels]


def test_letter_grades_are_refused_until_the_good_one_is_named(bench):
    graded = marked({"grade": "A"}, {"grade": "F"})
    assert "could mark a reply as bad" in bench.refusal(graded)
    assert trained(bench.prepare(graded, "data.columns.label=grade=A")) == GOOD


def test_ready_tokens_can_be_marked(bench):
    bench.refusal(jsonl({"input_ids": [1, 2], "label": True}, {"input_ids": [3, 4], "label": False}))
    assert [prepared.tokens.train.tokens.tolist() for prepared in bench.advised] == [[1, 2]]
    weighted = jsonl({"input_ids": [1, 2], "weight": 1}, {"input_ids": [3, 4], "weight": 0})
    assert bench.prepare(weighted).tokens.train.tokens.tolist() == [1, 2]


@pytest.mark.parametrize(
    "content",
    [
        marked({"label": False}, {"label": False}),
        marked({"verdict": "gut"}, {"verdict": "schlecht"}),
        marked({"mask": [0, 1]}, {"mask": [0, 0]}),
        corrected({"train_detail": [{"begin_offset": 0, "train": False}]}),
        marked({"label": 1}, {"label": 2}),
        marked({"split": 0}, {"split": 1}),
        marked({"mask": "[0, 1]"}, {"mask": "[0, 0]"}),
        marked({"checks": [{"passed": True}]}, {"checks": [{"passed": False}]}),
        jsonl({"messages": chat("a", BAD, "b", "Good"), "train_turns": [3]}),
    ],
    ids=["all bad", "other words", "a list", "spans", "classes", "numbered splits", "list as text", "checks", "turns"],
)
def test_a_mark_that_cannot_be_read_is_refused_without_a_guess(bench, content):
    assert "could mark a reply as bad" in bench.refusal(content)
    assert not bench.advised


@pytest.mark.parametrize(
    "columns",
    [
        {"id": [0, 1], "timestamp": [0, 1], "num_turns": [0, 1], "is_classification": [True, False]},
        {"bucket": [0, 1, 2], "topic": ["good", "bad"], "sentiment": ["positive", "negative"]},
        {"correct_option": [0, 1, 2], "final_answer": ["yes", "no"], "rejected_response": ["no", "Go away"]},
        {"verified": [True, True], "flagged": [False, False], "score": [5, 5], "public": [False, False]},
        {"score": [5.2, 3.8], "quality": ["good", "excellent"], "skip_prompt_formatting": [True, False, None]},
        {"max_stars_repo_path": ["a.py", "b.py"], "lang": ["ja", "no"], "cached": [True, False], "retries": [0, 1]},
    ],
)
def test_bookkeeping_passes(bench, columns):
    rows = [{"prompt": "a", "completion": "b"} | {k: v[i % len(v)] for k, v in columns.items()} for i in range(3)]
    assert bench.prepare(jsonl(*rows)).summary.examples == 3


def test_the_number_of_a_class_is_no_verdict_on_its_name(bench):
    rows = jsonl({"text": "a", "label": 0, "label_text": "sad"}, {"text": "b", "label": 1, "label_text": "glad"})
    prepared = bench.prepare(rows, "data.columns.prompt=text", "data.columns.response=label_text")
    assert trained(prepared) == [[f"sad{END}"], [f"glad{END}"]]


def test_every_doubtful_column_is_named_at_once(bench):
    message = bench.refusal(marked({"reward": 9, "ok": True}, {"reward": 1, "ok": False}))
    assert "'reward'" in message
    assert "The same goes for 'ok'" in message


@pytest.mark.parametrize("cell", ["[1, 1, 2, 2]", "[2]"])
def test_unknown_boundaries_are_refused_in_a_table_too(bench, cell):
    assert "where examples begin" in bench.refusal(f'input_ids,parts\n"[5, 6, 7, 8]","{cell}"\n', name="data.csv")


def test_a_list_that_is_taught_as_text_is_named(bench):
    assert "answer.0" in warned(bench.prepare("question,answer\nq,\"['a', 'b']\"\n", name="data.csv"))


def test_either_of_two_lettered_replies_could_be_the_bad_one(bench):
    bench.refusal(jsonl({"question": "q", "response_k": BAD, "response_j": "Good"}))
    assert not bench.advised


def test_a_column_can_be_disregarded(bench):
    rows = jsonl(*({"instruction": "a", "input": "x", "output": "b", "long": flag} for flag in (True, False)))
    assert "data.columns.ignore" in bench.refusal(rows)
    prepared = bench.prepare(rows, "data.columns.ignore=long,input")
    assert texts(prepared) == [f"<|im_start|>user\na{END}\n<|im_start|>assistant\nb{END}"] * 2


@pytest.mark.parametrize(
    ("test", "kept"),
    [("stars>=2", "23"), ("stars>2", "3"), ("stars<=1", "1"), ("stars=2", "2"), ("stars>1,stars<3", "2")],
)
def test_a_label_can_be_a_comparison(bench, test, kept):
    rows = jsonl(*({"prompt": "a", "completion": stars, "stars": stars} for stars in (1, 2, 3)))
    assert trained(bench.prepare(rows, f"data.columns.label={test}")) == [[digit + END] for digit in kept]


def test_a_label_that_is_not_understood_is_refused(bench):
    rows = marked({"stars": 5}, {"stars": 1})
    assert "5 is neither yes nor no" in bench.refusal(rows, "data.columns.label=stars")
    assert "cannot test 'stars>=many'" in bench.refusal(rows, "data.columns.label=stars>=many")


@pytest.mark.parametrize(
    "mark", [{"step_loss_mask": 0}, {"trainable": False}, {"masked": True}, {"weight": 1, "train": "no"}]
)
def test_a_masked_reply_is_context(bench, mark):
    prepared = bench.prepare(corrected(mark | {"id": 0, "timestamp": 1, "turn": 0}))
    assert trained(prepared) == GOOD
    assert BAD in texts(prepared)[0]
    assert not warned(prepared)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"use": False}, None),
        ({"use": 0}, {"use": 1}),
        ({"mask": True}, None),
        ({"mask": 1}, None),
        ({"metadata": {"use": False}}, None),
        ({"rating": 1}, {"rating": 5}),
        ({"content": [{"type": "text", "text": BAD, "use": False}]}, None),
    ],
)
def test_an_unknown_mark_on_a_reply_is_named(bench, first, second):
    assert "the message key" in bench.refusal(corrected(first, second), "data.system=S")
    assert [trained(prepared) for prepared in bench.advised] == [GOOD]


def test_a_key_that_every_reply_shares_is_only_named(bench):
    rows = jsonl({"messages": [*chat("a"), {"role": "assistant", "content": "b", "toxic": False}]})
    assert "'toxic'" in warned(bench.prepare(rows))
