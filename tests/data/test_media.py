"""Only text is trained. A row with an image is refused, since its reply would be learned without it."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardwise.data.template import USE_PLAIN
from shardwise.errors import UserError
from tests.data.toys import chat, jsonl, trained

SAID = "only text is trained"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)
TALK, TEXT = chat("What is it?", "A cat"), {"type": "text", "text": "What is it?"}
CALL = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {}}]}


def asking(part):
    return {"messages": chat([part, TEXT], "A cat")}


def returning(content):
    return {"messages": [TALK[0], CALL, {"role": "tool", "content": content}, TALK[1]]}


ROWS = {
    **{kind: asking({"type": kind}) for kind in ("image", "image_url", "audio", "input_audio", "video")},
    "Gemini's part": asking({"inlineData": {"mimeType": "image/png", "data": "AAAA"}}),
    "a part with text too": asking({"image": "cat.png", "text": "Look"}),
    "a message's key": {"messages": [TALK[0] | {"images": ["AAAA"]}, TALK[1]]},
    "a tool's result": returning([TEXT, {"type": "image", "source": {"data": "AAAA"}}]),
    "a prompt of parts": {"prompt": [{"type": "image"}, TEXT], "completion": "A cat"},
    **{name: {"messages": TALK, name: "cat.x"} for name in ("image", "Audio", "video", "image_path", "imageUrl")},
    "images": {"messages": TALK, "images": ["cat.png"]},
    "a placeholder": {"messages": chat("<image>What is it?", "A cat"), "images": ["cat.png"]},
    "a data URI": {"question": "What is it?", "answer": "A cat", "picture": "data:image/png;base64,AAAA"},
    "an image folder's metadata": {"file_name": "cat.png", "text": "A cat"},
    "ready tokens": {"input_ids": [1, 2], "pixel_values": [[0.0]]},
}


@pytest.mark.parametrize("name", ROWS)
def test_media_is_refused(bench, name):
    assert SAID in bench.refusal(jsonl(ROWS[name]))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TALK, "images": [], "image": None, "video": "", "image_id": "7"},
        {"messages": chat("What does <image> do in SVG?", "A cat")},
        returning([{"type": "video", "title": "Cats"}]),
    ],
)
def test_text_that_only_looks_like_it_is_trained(bench, row):
    assert "A cat" in trained(bench.prepare(jsonl(row), USE_PLAIN))[0][-1]


def test_a_column_can_be_ignored_unless_the_text_refers_to_it(bench):
    assert trained(bench.prepare(jsonl(ROWS["images"]), "data.columns.ignore=images")) == [["A cat<|im_end|>"]]
    assert "refers to it as <image>" in bench.refusal(jsonl(ROWS["a placeholder"]), "data.columns.ignore=images")


@pytest.mark.parametrize("value", [PNG, {"bytes": PNG, "path": None}, [{"bytes": None, "path": "cat.jpg"}]])
def test_an_image_in_parquet_is_refused_whatever_its_column_is_called(bench, value):
    pq.write_table(pa.Table.from_pylist([{"messages": TALK, "photo": value}]), path := bench.folder / "data.parquet")
    with pytest.raises(UserError, match=f"row 1: the column 'photo' holds media, and {SAID}"):
        bench.prepare_path(path)


def test_a_datasets_folder_and_a_folder_of_images(bench):
    from datasets import Dataset

    rows = Dataset.from_list([{"messages": TALK, "image": {"bytes": PNG, "path": "cat.png"}}])
    rows.save_to_disk(bench.folder / "saved")
    for path in (bench.folder / "saved", bench.write("cats/1.png", PNG).parent):
        with pytest.raises(UserError, match=SAID):
            bench.prepare_path(path)
