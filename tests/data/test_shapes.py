import json

import pytest

from tests.data.toys import STOCK, chat, jsonl, suggested, texts, trained, warned

END = "<|im_end|>"
QWEN = f"model.chat_template={STOCK / 'qwen2_5.jinja'}"


def rendered(*messages):
    return "\n".join(f"<|im_start|>{role}\n{text}{END}" for role, text in messages)


def parts(*pieces, key="text"):
    return [{"type": "text", key: piece} for piece in pieces]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Hi", "Hello")},
        {"Messages": [{"Role": " User", "Content": "Hi"}, {"role": "ASSISTANT", "content": "Hello"}]},
        {"messages": [message | {"tool_calls": None, "name": None} for message in chat("Hi", "Hello")], "tools": None},
        {"messages": chat(parts("H", "i"), parts("Hel", "lo", key="value"))},
        {"messages": json.dumps(chat("Hi", "Hello"))},
        {"messages": repr(chat("Hi", "Hello"))},
        {"id": "a1", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"instruction": "Hi", "context": None, "response": "Hello"},
        {"instruction": "Hi", "instances": [{"input": "", "output": "Hello"}]},
        {"instruction": "Hi", "examples": [{"output": "Hello"}]},
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": chat("Hi"), "completion": chat("Hi", "Hello")[1:]},
        {" Question ": "Hi", "ANSWER": "Hello"},
        {"input": "Hi", "output": "Hello"},
        chat("Hi", "Hello"),
        [dict(reversed(message.items())) for message in chat("Hi", "Hello")],
        {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": [{"text": "Hello"}]}]},
        {"conversation": [{"human": "Hi", "assistant": "Hello"}]},
        {"conversation": [{"system": "", "input": "Hi", "output": "Hello"}]},
        {"dialog": [["Hi", "Hello"]]},
        {"prompt": "Hi", "completion": f"Hello{END}\n"},
    ],
)
def test_every_shape_of_one_exchange_gives_the_same_example(bench, row):
    prepared = bench.prepare(jsonl(row))
    assert texts(prepared) == [rendered(("user", "Hi"), ("assistant", "Hello"))]
    assert trained(prepared) == [[f"Hello{END}"]]
    assert not warned(prepared)


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Sum", "input": "1 2", "output": "3"},
        {"instruction": "Sum", "context": "1 2", "response": "3"},
        {"question": "Sum", "context": "1 2", "answer": 3},
    ],
)
def test_input_and_context_follow_the_instruction(bench, row):
    assert texts(bench.prepare(jsonl(row))) == [rendered(("user", "Sum\n\n1 2"), ("assistant", "3"))]


def test_alpaca_history_and_system(bench):
    prepared = bench.prepare(jsonl({"system": "S", "history": [["a", "b"]], "instruction": "c", "output": "d"}))
    turns = [("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    assert texts(prepared) == [rendered(*turns)]
    assert trained(prepared) == [[f"b{END}", f"d{END}"]]


def test_data_system_is_for_rows_without_one(bench):
    rows = jsonl({"messages": chat("a", "b", system="Own")}, {"prompt": "a", "completion": "b"})
    assert [text.split(END)[0] for text in texts(bench.prepare(rows, "data.system=Given"))] == [
        "<|im_start|>system\nOwn",
        "<|im_start|>system\nGiven",
    ]


def test_train_on(bench):
    rows = jsonl({"messages": chat("a", "b", "c", "d")})
    assert trained(bench.prepare(rows, "data.train_on=last_reply")) == [[f"d{END}"]]
    everything = bench.prepare(rows, "data.train_on=all")
    assert trained(everything) == [[texts(everything)[0].removeprefix("<|im_start|>")]]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}])
def test_a_reply_of_weight_zero_is_context(bench, mark):
    messages = chat("a", "b", "c", "d")
    messages[1] |= mark
    prepared = bench.prepare(jsonl({"messages": messages}), "data.system=S")
    assert trained(prepared) == [[f"d{END}"]]
    assert f"assistant\nb{END}" in texts(prepared)[0]


def test_replies_inside_a_prompt_are_context(bench):
    row = {"prompt": chat("a", "b", "c"), "completion": "d"}
    assert trained(bench.prepare(jsonl(row))) == [[f"d{END}"]]


def tool_row(arguments, **extra):
    call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    messages = [
        *chat("Add"),
        {"role": "assistant", "tool_calls": [call], **extra},
        {"role": "tool", "tool_call_id": "call_1", "content": "3"},
        {"role": "assistant", "content": "Three"},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "add"}}]}


def test_tool_arguments_in_every_form_and_type(bench):
    rows = [tool_row({"a": 1.5}), tool_row('{"a": 1.5}', content=None), tool_row({"a": 1.5}, content="")]
    prepared = bench.prepare(jsonl(*rows, tool_row({"a": "x"})), QWEN)
    call = '<tool_call>\n{"name": "add", "arguments": {"a": %s}}\n</tool_call>' + END
    assert trained(prepared) == [[call % value, f"Three{END}"] for value in ("1.5", "1.5", "1.5", '"x"')]
    assert len(set(texts(prepared)[:3])) == 1


def test_sharegpt_tool_calls(bench):
    turns = [("human", "Add"), ("function_call", '{"name": "add", "arguments": {"a": 1}}'), ("observation", "3")]
    row = {
        "conversations": [{"from": role, "value": text} for role, text in [*turns, ("gpt", "Three")]],
        "tools": '[{"name": "add"}]',
    }
    assert bench.prepare(jsonl(row), QWEN).fingerprint == bench.prepare(jsonl(tool_row({"a": 1})), QWEN).fingerprint


def test_tools_under_a_template_without_them_are_refused_with_one_that_works(bench):
    rows = jsonl(tool_row({"a": 1}))
    prepared = bench.prepare(rows, *suggested(bench.refusal(rows), 1))
    assert trained(prepared) == [['<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call></s>', "Three</s>"]]


def weighted(*weights):
    return {"messages": chat("a", [{"type": "text", "text": "b", "weight": weight} for weight in weights])}


@pytest.mark.parametrize("bad", [0, -1])
def test_parts_of_different_weights_are_trained_only_on_request(bench, bad):
    assert "differ in weight" in bench.refusal(jsonl(weighted(bad, 1)))
    assert not bench.advised
    assert trained(bench.prepare(jsonl(weighted(bad, 1)), "data.message_weights=ignore")) == [["bb" + END]]


@pytest.mark.parametrize(
    ("row", "cause", "settings", "labels"),
    [
        ({"text": "Lost card", "category": "card"}, "beside category", 2, "card"),
        ({"text": "Great", "label": 1}, "beside label", 2, "1"),
        ({"Source Text": "Hi", "French": "Salut"}, "no known shape", 2, "Salut"),
        ({"prompt": "Hi", "chosen": "Good", "rejected": "Bad"}, "preference pairs", 2, "Good"),
        ({"chosen": chat("Hi", "Good"), "rejected": chat("Hi", "Bad")}, "preference pairs", 1, "Good"),
        ({"prompt": "Hi", "chosen": chat("Hi", "Good"), "rejected": chat("Hi", "Bad")}, "preference pairs", 2, "Good"),
        (
            {"input": {"messages": chat("Hi")}, "preferred_output": chat("", "Good")[1:], "non_preferred_output": []},
            "preference pairs",
            2,
            "Good",
        ),
        ({"chosen": chat("Hi", "Good", system="S"), "rejected": [], "prompt": "Hi"}, "preference pairs", 1, "Good"),
        ({"conversations": chat("Hi"), "chosen": "Good", "rejected": "Bad"}, "preference pairs", 2, "Good"),
        ({"prompt": "Hi", "chosen": "Good", "rejected": "Bad", "score_rejected": -1}, "preference pairs", 2, "Good"),
        ({"log": chat("Hi", "Good"), "note": "x"}, "no known shape", 1, "Good"),
        ({"request": {"messages": chat("Hi", "Good")}}, "no known shape", 1, "Good"),
        ({"url": "x", "best_answer": "Good", "title": "Hi"}, "no known shape", 2, "Good"),
        ({"question": "Hi", "answer": {"start": 3, "text": ["Good"]}}, "must be text", 1, "Good"),
        ({"problem": "1+1", "solution": "Add", "answer": "2"}, "several columns", 2, "2"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}, "weight is 0.5", 1, "b"),
        (weighted(2), "weight is 2", 1, "b"),
    ],
)
def test_a_guess_is_refused_with_settings_that_work(bench, row, cause, settings, labels):
    message = bench.refusal(jsonl(row))
    assert cause in message
    prepared = bench.prepare(jsonl(row), *suggested(message, settings))
    assert trained(prepared) == [[labels + END]]
    assert texts(prepared)[0].count("<|im_start|>user") == 1


def test_columns_join_and_reach_inside(bench):
    row = {"title": "T", "body": "B", "answers": {"text": ["A"]}, "persona": "P"}
    settings = ["data.columns.prompt=title,body", "data.columns.response=answers.text.0", "data.columns.system=persona"]
    assert texts(bench.prepare(jsonl(row), *settings)) == [
        rendered(("system", "P"), ("user", "T\n\nB"), ("assistant", "A"))
    ]
    assert "Did you mean title?" in bench.refusal(jsonl(row), "data.columns.prompt=titel", settings[1])


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"prompt": "a", "completion": "b", "rationale": "why"}, "column 'rationale' is not trained on"),
        ({"prompt": "a", "completion": "b", "history": "Long ago"}, "column 'history' is not trained on"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "b", "refusal": "no"}]}, "key 'refusal'"),
        ({"messages": chat("a", "b", "c")}, "after the last trained reply"),
        ({"messages": chat("a")}, "dropped, as it has no reply"),
        ({"prompt": "a", "completion": " "}, "dropped, as the reply is empty"),
        ({"prompt": "", "completion": "b"}, "dropped, as the prompt is empty"),
        ({"prompt": "a", "completion": f"b{END}c"}, f"holds the text {END}"),
    ],
)
def test_text_is_never_left_out_silently(bench, row, note):
    warning = warned(bench.prepare(jsonl({"prompt": "x", "completion": "y"}, row)))
    assert note in warning
    assert "data.jsonl, line 2" in warning


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a"}, "no reply"),
        ({"prompt": "a", "completion": None}, "completion is null"),
        ({"prompt": "a", "completion": ["b", "c"]}, "completion.0"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "'narrator' is unknown"),
        ({"messages": chat([{"type": "image_url", "image_url": {}}], "b")}, "only text"),
        ({"messages": chat("a", None)}, "message 2: its content is missing"),
        (tool_row("{broken"), "not valid JSON"),
        ({"messages": chat(*["a"] * 2002)}, "limit of 2,000"),
        (tool_row(json.loads('{"a":' * 100 + "1" + "}" * 100)), "limit of 64"),
        ({"content": "Hi", "role": "user"}, "the row is one message"),
        ({"prompt": "Hi", "reply_a": "Bad", "reply_b": "Good", "winner": "b"}, "no known shape"),
        ({"messages": chat("a", "b"), "chat_template_kwargs": {"tools": []}}, "cannot set tools"),
        ({"input_ids": [1, 2], "loss_mask": [1, 2]}, "only 0 and 1"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 5]}, "skips positions"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2, 2]}, "does not divide"),
        ({"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2], "position_ids": [0, 1, 2, 0]}, "disagree"),
        ({"input_ids": [1, 2, 3, 4], "part": [0, 0, 1, 1]}, "'part' could say"),
        ({"input_ids": [1, 2, 3, 4], "starts": [0, 2]}, "'starts' could say"),
        ({"input_ids": [1, 99999]}, "outside the model's vocabulary"),
        ({"input_ids": [1, 2], "labels": [1]}, "must line up"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2, 3, 4, 5], "labels": [2, 3, 4, 5, -100]}, "already shifted"),
    ],
)
def test_a_broken_row_is_named(bench, row, cause):
    message = bench.refusal(jsonl({"prompt": "x", "completion": "y"}) + "\n" + jsonl(row))
    assert "data.jsonl, line 3" in message
    assert cause in message


def test_no_length_is_advised_for_a_row_that_none_would_keep(bench):
    message = bench.refusal(jsonl({"messages": chat(*"ab" * 501)}), f"model.chat_template={STOCK / 'qwen3.jinja'}")
    assert "limit of 500 replies" in message
    assert not bench.advised


def test_half_a_character_is_named(bench):
    assert "line 1: it holds half of a character" in bench.refusal('{"prompt": "a", "completion": "\\ud83d"}')


def test_raw_text_is_split_into_pieces_not_lines(bench):
    document = "".join(f"Line {number}\n" for number in range(20))
    prepared = bench.prepare(document, "data.max_length=40", name="book.txt")
    assert "".join(text.removeprefix("<s>") for text in texts(prepared)) == f"{document}</s>"
    assert "".join(span for [span] in trained(prepared)) == f"{document}</s>"
    assert set(next(prepared.tokens.train.length_blocks())[:-1]) == {40}


def test_text_rows_get_one_bos_and_one_eos(bench):
    prepared = bench.prepare(jsonl({"id": 1, "text": "One"}, {"text": "<s>Two</s>"}))
    assert texts(prepared) == ["<s>One</s>", "<s>Two</s>"]


def test_ready_tokens_keep_their_labels_and_lose_their_padding(bench):
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
    ]
    store = bench.prepare(jsonl(*rows)).tokens.train
    assert [(tokens.tolist(), labels.tolist()) for tokens, labels in store.sequences(range(3))] == [
        ([5, 6, 7, 8], [-100, -100, 7, 8]),
        ([5, 6], [-100, 6]),
        ([5, 6, 7], [-100, -100, 7]),
    ]


@pytest.mark.parametrize(
    "packing",
    [
        {"position_ids": [0, 1, 2, 0, 1]},
        {"position_ids": [0, 1, 2, 0, 1], "attention_mask": [1] * 5, "seq_lengths": [3, 2], "token_type_ids": [0] * 5},
        {"seq_lengths": [3, 2]},
        {"cu_seqlens": [0, 3, 5]},
        {"attention_mask": [1, 1, 1, 2, 2]},
        {"document_ids": [7, 7, 7, 9, 9]},
        {"input_ids": [0, 5, 6, 7, 8, 9], "attention_mask": [0, 1, 1, 1, 1, 1], "seq_lengths": [3, 2]},
        {"input_ids": [0, 5, 6, 7, 8, 9], "attention_mask": [0, 1, 1, 1, 1, 1], "seq_lengths": [4, 2]},
        {"input_ids": [5, 6, 7, 8, 9, 0, 0], "position_ids": [0, 1, 2, 0, 1, 0, 0]},
    ],
)
def test_a_packed_row_is_its_examples(bench, packing):
    store = bench.prepare(jsonl({"input_ids": [5, 6, 7, 8, 9]} | packing)).tokens.train
    assert [[(tokens.tolist(), labels.tolist()) for tokens, labels in store[index]] for index in range(len(store))] == [
        [([5, 6, 7], [-100, 6, 7])],
        [([8, 9], [-100, 9])],
    ]


@pytest.mark.parametrize("end", [f"{END}\n", END, "</s>\n"])
def test_text_that_is_templated_already_gets_no_second_end(bench, end):
    prepared = bench.prepare(jsonl({"text": f"Hi{end}"}))
    assert texts(prepared) == [f"<s>Hi{end.strip()}"]
    assert prepared.tokens.train.tokens[-1] == prepared.end_token_ids[0]


@pytest.mark.parametrize(
    "row",
    [
        {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": chat([{"text": "a"}], [{"text": "b"}])},
        {"schemaVersion": "1", "system": [{"text": "S"}], "messages": chat([{"text": "a"}], [{"text": "b"}])},
        {"chosen": (good := chat("a", "b", system="S")), "rejected": chat("a", "Bad"), "messages": good},
    ],
)
def test_other_services_conversations(bench, row):
    assert texts(bench.prepare(jsonl(row))) == [rendered(("system", "S"), ("user", "a"), ("assistant", "b"))]


@pytest.mark.parametrize(
    ("row", "setting", "cause"),
    [
        ({"text": "a b"}, "data.system=S", "data.system applies to conversations"),
        ({"input_ids": [1, 2]}, "data.system=S", "data.system applies to conversations"),
        ({"input_ids": [1, 2]}, "data.columns.system=x", "data.columns.system applies to conversations"),
        ({"text": "a b"}, "data.train_on=last_reply", "data.train_on applies to conversations"),
        ({"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}, "data.train_on=all", "leave some out"),
        ({"prompt": chat("a", "b", "c"), "completion": "d"}, "data.train_on=all", "not trained"),
        ({"prompt": "a", "completion": "b"}, "data.columns.system=persona", "'persona', which no row has"),
        ({"prompt": "a", "completion": "b"}, "data.columns.prompt=prompt,titel", "'titel', which no row has"),
        ({"prompt": "a", "completion": "b"}, "data.columns.label=ok", "'ok', which no row has"),
        ({"prompt": "a", "completion": "b"}, "data.columns.ignore=ok", "'ok', which no row has"),
        ({"a": chat("a", "b"), "b": chat("c", "d")}, "data.columns.messages=a,b", "names one column"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(bench, row, setting, cause):
    assert cause in bench.refusal(jsonl(row), setting)


def test_a_setting_for_part_of_a_mixture_applies_there(bench):
    prepared = bench.prepare(jsonl({"text": "One"}, {"prompt": "a", "completion": "b"}), "data.system=S")
    assert texts(prepared) == ["<s>One</s>", rendered(("system", "S"), ("user", "a"), ("assistant", "b"))]
    assert "data.system has no effect on raw text" in warned(prepared)
