import pytest
from typer.testing import CliRunner

from shardwise.cli import app
from shardwise.config import compose
from shardwise.errors import UserError
from tests.importers.samples import AXOLOTL, TRL, save


def run(*arguments):
    return CliRunner().invoke(app, ["import", *map(str, arguments)], catch_exceptions=False)


def test_the_recipe_is_printed_or_written_and_never_overwritten(folder):
    theirs, ours = save(folder, AXOLOTL), folder / "ours.yaml"
    printed = run(theirs, "--devices", 2)
    assert "1 unsupported" in printed.stderr and "adamw_bnb_8bit" in printed.stderr
    assert run(theirs, "--devices", 2, "--output", ours).stdout == ""
    assert compose(str(ours)).train.batch_size == 12
    with pytest.raises(UserError, match="exists already"):
        run(theirs, "--output", ours)
    assert ours.read_text() == printed.stdout


def test_a_stated_objective_is_not_guessed(folder):
    result = run(save(folder, TRL, "reward.yaml"), "--objective", "kto")
    assert "objective: kto" in result.stdout and "guess" not in result.stdout


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", None, "Cannot read a.yaml"),
        ("a.json", None, "Cannot read a.json"),
        ("a.yaml", "", "a.yaml is not a config of a known tool"),
        ("a.yaml", "services: {web: 1}", "a.yaml is not a config of a known tool. Its first key is 'services.web'"),
        ("a.yaml", "base_model: [a", "a.yaml, line 1 is not valid YAML"),
        ("a.yaml", "base_model: a/b\nseed: 1\nseed: 2", "line 3 cannot be used: 'seed' is set twice"),
        ("a.yaml", "base_model: a/b\nlearning_rate: 0,5", "a.yaml: learning_rate cannot be used"),
        ("a.yaml", "base_model: a/b\nmicro_batch_size: 0", "a.yaml: micro_batch_size is '0'"),
        ("a.yaml", "base_model: a/b\ntrain_on_inputs: maybe", "a.yaml: train_on_inputs is 'maybe'"),
        ("a.yaml", "distributed_type: FSDP\nnum_processes: 3\nnum_machines: 2", "a.yaml: num_processes gives 3"),
        ("a.json", '{"train_batch_size": 1,\n}', "a.json, line 2 is not valid JSON"),
        ("a.json", '{"train_batch_size": 1, "train_batch_size": 2}', "a.json: train_batch_size is set twice"),
        ("a.json", '{"train_batch_size": NaN}', "a.json: train_batch_size is 'NaN'"),
        ("a.json", "[1]", "a.json must hold one object"),
        pytest.param("a.json", "[" * 100_000, "a.json cannot be used", id="deep"),
    ],
)
def test_a_bad_file(folder, name, content, message):
    if content is not None:
        (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        run(name, "--output", "ours.yaml")
    assert not (folder / "ours.yaml").exists()
