import pytest

from shardwise.config import compose
from shardwise.config.sweep import compose_sweep
from shardwise.config.validate import read_config
from shardwise.errors import UserError
from shardwise.run.identity import check_same_settings
from shardwise.run.state import RunState

OFF = "data.template_args.enable_thinking=false"


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("false", False),
        ("True", True),
        ("no", False),
        ("0", 0),
        ("-512", -512),
        ("0.5", 0.5),
        ("1e-7", 1e-7),
        ("1e999", "1e999"),
        ("007", "007"),
        ("low", "low"),
        ("none", "none"),
        ("2026-01-04", "2026-01-04"),
        ("[search, 2]", ["search", 2]),
        ("{length: short, cite: true}", {"cite": True, "length": "short"}),
    ],
)
def test_a_value_is_what_it_spells_also_in_the_runs_config(tmp_path, typed, value):
    config = compose(None, [f"data.template_args.name={typed}"])
    (tmp_path / "config.yaml").write_text(config.to_yaml())
    for each in (config, read_config(tmp_path / "config.yaml")):
        assert repr(each.data.template_args) == repr({"name": value})


def test_the_command_line_changes_adds_and_unsets_a_recipes_arguments(tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("data:\n  template_args: {a: false, b: 1, c: low}\n")
    typed = ["data.template_args.b=2", "data.template_args.c=null", "data.template_args.d=high"]
    assert compose(str(recipe), typed).data.template_args == {"a": False, "b": 2, "d": "high"}


def test_a_sweep_varies_one():
    trials = compose_sweep(None, ["data.template_args.enable_thinking=true,false"]).trials
    assert [trial.config.data.template_args for trial in trials] == [{"enable_thinking": on} for on in (True, False)]


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("data.template_args.messages=1", "messages is reserved"),
        ("data.template_args.add_generation_prompt=false", "add_generation_prompt is reserved"),
        ("data.template_args.eos_token=x", "eos_token is reserved"),
        ("data.template_args.enable-thinking=false", "cannot be the name"),
        ("data.template_args=false", "name each argument"),
    ],
)
def test_a_wrong_name_is_refused(setting, said):
    with pytest.raises(UserError, match=said):
        compose(None, [setting])


def test_only_arguments_that_are_set_move_the_default_folder():
    def folder(*settings):
        return compose(None, settings).run.dir

    assert folder() == folder("data.template_args.enable_thinking=null") == folder("data.template_args={}")
    assert folder() != folder(OFF) == folder("data.template_args={enable_thinking: false}")
    assert folder(OFF) != folder("data.template_args.enable_thinking=true")


@pytest.mark.parametrize(
    ("before", "after"), [([], [OFF]), ([OFF], []), ([OFF], ["data.template_args.enable_thinking=true"])]
)
def test_a_run_continues_only_with_the_same_arguments(before, after):
    state = RunState(learned=compose(None, before).learned())
    check_same_settings(state, compose(None, before))
    with pytest.raises(UserError, match=r"data\.template_args\.enable_thinking: "):
        check_same_settings(state, compose(None, after))
