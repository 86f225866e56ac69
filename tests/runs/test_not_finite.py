"""A loss or gradient that is not finite costs one step, and weights that are not finite are never a success."""

import json

import pytest
from safetensors.torch import load_file, save_file

from shardwise.commands.pipeline import Pipeline
from shardwise.errors import UserError
from shardwise.run.identity import skipped_steps
from shardwise.run.state import RunState
from shardwise.sweep.trials import TrialPipeline
from tests.runs.project import assert_same_curve, status, steps_of
from tests.tiny import save_model, save_rows

POISON = 250


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """Settings with which step 3 of 5, and no other, meets a token whose embedding is NaN."""
    folder = tmp_path_factory.mktemp("poisoned")
    file = save_model(folder / "model") / "model.safetensors"
    weights = load_file(file)
    weights["model.embed_tokens.weight"][POISON] = float("nan")
    save_file(weights, file)
    rows = [{"input_ids": [5 + row, POISON if row == 5 else 9, 20 + row, 7]} for row in range(10)]
    data = [f"data.path={save_rows(folder / 'rows.jsonl', rows)}", "train.shuffle=false", "train.batch_size=2"]
    return [f"model={folder / 'model'}", "method=lora", "optim.lr=1e-2", "train.steps=5", "data.eval_path=null", *data]


@pytest.mark.parametrize(
    ("failing", "continuing"),
    [
        ("strategy=ddp", "strategy=ddp"),
        pytest.param("strategy=zero3 cluster.devices=2", "strategy=fsdp_full_shard", marks=pytest.mark.slow),
    ],
)
def test_the_steps_before_are_saved_the_rows_are_named_and_the_run_goes_on(
    project, poisoned, tmp_path, failing, continuing
):
    run = tmp_path / "run"
    output = project.train(run, *poisoned, *failing.split(), expect=1)
    assert "has values that are not finite in model.embed_tokens.weight" in output
    assert "Error: The loss is nan at step 3." in output
    assert "rows.jsonl, line 5" in output and "rows.jsonl, line 6" in output and "line 7" not in output
    assert "run.skip_steps=3 " in output
    assert [status(run)[key] for key in ("state", "step", "checkpoint_step")] == ["failed", 2, 2]

    project.train(run, *poisoned, *continuing.split(), "run.skip_steps=3")
    assert [status(run)[key] for key in ("state", "step", "skipped_steps")] == ["finished", 5, [3]]
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], "loss" in line) for line in lines] == [(step, step != 3) for step in range(1, 6)]


@pytest.mark.slow
def test_a_skipped_step_is_remembered_and_is_no_step_of_adams(project, poisoned, tmp_path):
    project.train(tmp_path / "unbroken", *poisoned, "run.skip_steps=1,3", "checkpoint.every_steps=1")
    project.train(tmp_path / "broken", *poisoned, "run.skip_steps=1,3", "run.stop_after=2")
    project.train(tmp_path / "broken", *poisoned)
    assert [line["step"] for line in steps_of(tmp_path / "unbroken")] == [2, 4, 5]
    assert_same_curve(steps_of(tmp_path / "broken"), steps_of(tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("typed", "expected"), [("null", [2, 9]), ("12", [2, 12]), ("[2,9,12]", [2, 9, 12]), ("[]", [2])]
)
def test_the_setting_replaces_only_the_steps_that_are_yet_to_come(project, typed, expected):
    config = project.config("run", f"run.skip_steps={typed}")
    assert skipped_steps(RunState(skipped_steps=[2, 9]), config, done=4) == expected


@pytest.mark.parametrize(("steps", "message"), [("4", "has made that step's update"), ("100001", "only 100000 steps")])
def test_a_step_that_cannot_be_skipped_is_refused(project, stopped_run, steps, message):
    with pytest.raises(UserError, match=message):
        Pipeline().prepare(project.config(stopped_run, f"run.skip_steps={steps}"))


def test_a_trial_that_is_past_a_step_does_not_stop_its_sweep(project, stopped_run, caplog):
    run = TrialPipeline(dry_run=False, fresh=False).prepare(project.config(stopped_run, "run.skip_steps=[3,9]"))
    assert run.config.run.skip_steps == [9]
    assert "does not skip step 3: it has made that update" in caplog.text


def test_weights_that_are_not_finite_are_neither_saved_nor_exported(project, tmp_path):
    run = tmp_path / "run"
    assert "not finite" in project.train(run, "train.steps=1", "optim.lr=1e39", "optim.warmup_steps=0", expect=1)
    assert [status(run)[key] for key in ("state", "checkpoint_step", "model_dir")] == ["failed", None, None]
    for line in (run / "metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
