"""The same command continues a run on any layout, and nothing else does."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from shardwise.run.metrics import read_metrics
from tests.processes import shardwise
from tests.runs.project import assert_same_curve, eval_lines, status, steps_of
from tests.tiny import save_model, save_rows, token_rows

ENGINES = [
    "strategy=zero3 cluster.devices=3",
    "strategy=fsdp_full_shard cluster.devices=2 compute.micro_tokens=500",
    "strategy=zero2 offload=cpu_optimizer cluster.devices=2",
    "strategy=ddp compute.gradient_checkpointing=true",
    "strategy=zero3 cluster.devices=2",
]
AXES = [
    "strategy=zero3 cluster.devices=2",
    "strategy=fsdp_full_shard parallel.tensor=2 cluster.devices=4",
    "strategy=fsdp_full_shard parallel.pipeline=2 cluster.devices=2",
    "strategy=ddp",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "legs"), [("full", ENGINES), ("lora", ENGINES), ("full", AXES)], ids=["full", "lora", "axes"]
)
def test_a_relay_matches_the_unbroken_run(project, tmp_path, method, legs):
    learned = [f"method={method}", f"train.steps={2 * len(legs)}", "optim.lr=1e-3", "eval.every_steps=3"]
    unbroken, relayed = tmp_path / "unbroken", tmp_path / "relayed"
    project.train(unbroken, *learned)
    for number, leg in enumerate(legs, 1):
        project.train(relayed, *learned, *leg.split(), f"run.stop_after={2 * number}")

    assert_same_curve(steps_of(relayed), steps_of(unbroken))
    got, expected = (eval_lines(read_metrics(run / "metrics.jsonl")) for run in (relayed, unbroken))
    assert got == [pytest.approx(line, abs=1e-5) for line in expected]
    got, expected = (load_file(next(run.glob("model/*.safetensors"))) for run in (relayed, unbroken))
    assert got.keys() == expected.keys()
    assert max((got[name] - value).abs().max() for name, value in expected.items()) < 1e-4
    launches = status(relayed)["launches"]
    assert [f"strategy={launch['layout']['strategy']}" for launch in launches] == [leg.split()[0] for leg in legs]
    assert [launch["from_step"] for launch in launches] == list(range(0, 2 * len(legs), 2))


@pytest.mark.slow
def test_with_dropout_the_same_layout_continues_exactly(project, tmp_path):
    model = save_model(tmp_path / "model", attention_dropout=0.3)
    settings = [f"model={model}", "method=lora", "method.dropout=0.2", "train.steps=8", "cluster.devices=2"]
    assert "This run uses dropout" in project.train(tmp_path / "unbroken", *settings)
    project.train(tmp_path / "broken", *settings, "run.stop_after=4")  # inside the second epoch
    project.train(tmp_path / "broken", *settings)
    runs = tmp_path / "broken", tmp_path / "unbroken"
    assert len({tuple(line["loss"] for line in steps_of(run)) for run in runs}) == 1
    assert len({(run / "model/adapter_model.safetensors").read_bytes() for run in runs}) == 1
    assert all(line["computed_tokens"] == line["tokens"] for line in steps_of(runs[0]))


def test_a_finished_run_is_left_alone_and_can_be_trained_longer(project, tmp_path):
    run = tmp_path / "a run's folder $HOME $$ $local_rank"
    assert f"The model is in {run / 'model'}" in project.train(run, "train.steps=3")
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert "Nothing to do" in project.train(run, "train.steps=3", "strategy=zero2")
    assert "Nothing to do" in shardwise("train", run / "config.yaml")
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before

    first_model = (run / "model/model.safetensors").read_bytes()
    shard = run / "checkpoints/step-00000003/exp_avg-00000.safetensors"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert "its checkpoints are damaged" in project.train(run, "train.steps=5", expect=2)
    assert (status(run)["state"], status(run)["model_dir"]) == ("finished", str(run / "model"))
    shard.write_bytes(whole)

    (run / "exports/step-3").mkdir(parents=True)
    (run / "model/README.md").write_text("mine")
    assert "Continuing from the checkpoint of step 3" in project.train(run, "train.steps=5")
    assert [line["step"] for line in steps_of(run)] == [1, 2, 3, 4, 5]
    assert (run / "exports/step-3-1/model.safetensors").read_bytes() == first_model
    assert (run / "exports/step-3-1/README.md").read_text() == "mine"
    assert "Finished after 5 steps" in max(run.glob("logs/*.log")).read_text().splitlines()[-1]
    final_model = (run / "model/model.safetensors").read_bytes()
    assert final_model != first_model

    shutil.rmtree(run / "model")
    assert shardwise("export", run).strip() == str(run / "model")
    assert (run / "model/model.safetensors").read_bytes() == final_model


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("optim.lr=3e-4", "optim.lr: 0.0001 -> 0.0003"),
        ("method=lora", "method.name: full -> lora"),
        ("train.seed=1", "train.seed: 0 -> 1"),
        ("train.steps=50", "longer but not shorter"),
    ],
)
def test_a_changed_setting_is_refused(project, stopped_run, change, shown):
    output = project.train(stopped_run, change, expect=2)
    assert shown in output
    assert "--fresh" in output


def test_an_edited_config_file_is_refused(stopped_run):
    config = stopped_run / "config.yaml"
    config.write_text(config.read_text().replace("batch_size: 5", "batch_size: 6"))
    assert "train.batch_size: 5 -> 6" in shardwise("train", config, expect=2)


def test_inputs_may_move_but_not_change(project, stopped_run, tmp_path):
    data = save_rows(tmp_path / "moved.jsonl", token_rows(13))
    model = shutil.copytree(project.folder / "model", tmp_path / "moved")
    moved = [f"data.path={data}", f"model={model}", "--dry-run"]
    project.train(stopped_run, *moved)

    save_rows(data, token_rows(13, seed=5))
    assert "the training tokens differ" in project.train(stopped_run, *moved, expect=2)
    save_rows(data, token_rows(13))
    other = save_rows(tmp_path / "other.jsonl", token_rows(7, seed=2))
    assert "the held-out data differs" in project.train(stopped_run, *moved, f"data.eval_path={other}", expect=2)
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "the base model's weights or config.json differ" in project.train(stopped_run, *moved, expect=2)


def test_a_run_whose_checkpoints_are_gone_does_not_silently_start_again(project, stopped_run):
    shutil.rmtree(stopped_run / "checkpoints")
    assert "its checkpoints are gone" in project.train(stopped_run, expect=2)
    assert len(steps_of(stopped_run)) == 4


def test_a_format_1_run_continues(tmp_path):
    """The folder was written by the first release. Never regenerate it: add a new one for a new format."""
    copy = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy")
    assert status(copy / "run")["step"] == 3
    assert (Path(shardwise("export", copy / "run").strip()) / "model.safetensors").is_file()
    output = shardwise("train", copy / "run/config.yaml", f"model={copy / 'model'}", f"data.path={copy / 'data.jsonl'}")
    assert "Continuing from the checkpoint of step 3" in output
    assert_same_curve(steps_of(copy / "run"), read_metrics(copy / "unbroken-metrics.jsonl"))
