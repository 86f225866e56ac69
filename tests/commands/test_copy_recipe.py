"""`shardwise recipes NAME --output FOLDER`."""

import pytest

from shardwise.commands.copy_recipe import copy_recipe
from shardwise.config import compose
from shardwise.config.groups import SearchPath
from shardwise.errors import UserError


def test_the_copy_reads_its_own_data(tmp_path):
    recipe, *data = copy_recipe("tutorial_sft", SearchPath(), tmp_path / "new")
    assert [path.name for path in data] == ["tickets.csv", "tickets_test.csv"]
    settings = compose(str(recipe)).data.model_dump_json()
    assert all(str(path) in settings and path.is_file() for path in data)


@pytest.mark.parametrize(
    ("name", "folder", "message"),
    [("demo", ".", "demo.jsonl exists already"), ("demo", "demo.jsonl", "Cannot copy"), (None, ".", "Name it")],
)
def test_a_refusal_changes_nothing(tmp_path, name, folder, message):
    (mine := tmp_path / "demo.jsonl").write_text("mine")
    with pytest.raises(UserError, match=message):
        copy_recipe(name, SearchPath(), tmp_path / folder)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"
