"""What a release wrote opens whole. Never write `format-1/` again: a new format gets a folder of its own."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.processes import shardwise
from tests.release.surface import FULL, LORA, SWEEP, printed

AS_BEGUN = {
    "full": (FULL, ["data.eval_fraction=0.25"]),
    "lora": (LORA, ["data.eval_path=more.jsonl", "method=lora", "method.rank=2"]),
}


def curve(path):
    lines = map(json.loads, Path(path).read_text().splitlines())
    return [{key: line[key] for key in ("step", "loss", "lr", "tokens", "eval_loss") if key in line} for line in lines]


def assert_unbroken(run, method):
    expected = curve(f"unbroken/{method}.jsonl")
    assert curve(f"{run}/metrics.jsonl") == [pytest.approx(line, abs=1e-5) for line in expected]


@pytest.mark.parametrize("method", ["full", pytest.param("lora", marks=pytest.mark.slow)])
def test_a_stopped_run_continues_on_the_unbroken_curve(released, method):
    run, settings = AS_BEGUN[method]
    assert "Continuing from the checkpoint of step 3" in shardwise("train", "sums.yaml", *settings, f"run.dir={run}")
    assert_unbroken(run, method)
    assert json.loads(printed("status", run, "--json"))["model_dir"] == str(released / run / "model")


@pytest.mark.parametrize(("run", "file"), [(FULL, "model.safetensors"), (LORA, "adapter_model.safetensors")])
def test_a_stopped_run_exports_and_reports(released, run, file):
    status = json.loads(printed("status", run, "--json"))
    assert (status["state"], status["step"], status["total_steps"], status["checkpoint_step"]) == ("stopped", 3, 6, 3)

    exported = load_file(Path(printed("export", run).strip()) / file)
    saved = load_file(f"{run}/checkpoints/step-00000003/weights-00000.safetensors")
    assert {name.removeprefix("base_model.model."): value.tolist() for name, value in exported.items()} == {
        name: value.tolist() for name, value in saved.items()
    }
    assert f"{status['eval_loss']:.4f}" in Path(printed("report", run).strip()).read_text()


def test_a_sweep_is_ranked_exported_and_reported(released):
    trials = json.loads(printed("status", SWEEP, "--json"))["trials"]
    assert [(trial["overrides"], trial["state"], trial["rank"]) for trial in trials] == [
        ({"method": "lora"}, "finished", 1),
        ({"method": "full"}, "stopped", None),
    ]
    assert printed("export", trials[0]["dir"]).strip() == f"{trials[0]['dir']}/model"
    assert "method-full-c39cd9" in Path(printed("report", SWEEP).strip()).read_text()


@pytest.mark.slow
def test_a_stopped_sweep_continues(released):
    settings = ["data.eval_fraction=0.25", "method.rank=2", "method=full,lora", f"run.dir={SWEEP}"]
    assert "1 to run, 1 finished" in shardwise("sweep", "sums.yaml", *settings)
    assert_unbroken(f"{SWEEP}/method-full-c39cd9", "full")
    assert [trial["rank"] for trial in json.loads(printed("status", SWEEP, "--json"))["trials"]] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("run", [FULL, LORA])
def test_a_stopped_run_is_evaluated_on_the_rows_that_it_held_out(released, run):
    scores = json.loads(printed("evaluate", run, "eval.metric=exact_match", "--json"))
    last = [line for line in curve(f"{run}/metrics.jsonl") if "eval_loss" in line][-1]
    assert (scores["tuned"]["step"], last["step"]) == (3, 2)
    assert scores["tuned"]["loss"] < last["eval_loss"] < scores["base"]["loss"]


def test_a_run_is_not_evaluated_on_rows_that_have_changed(released):
    Path("more.jsonl").write_text(Path("sums.jsonl").read_text())
    assert "its files now give others" in " ".join(shardwise("evaluate", LORA, expect=2).split())
