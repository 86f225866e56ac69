"""`best/`, patience and the models kept by epoch, in a run that overfits."""

import json
import shutil
from pathlib import Path

import pytest

from shardwise.commands.plan import plan
from shardwise.run.best import Best, BestFolder
from shardwise.run.metrics import read_evaluations
from shardwise.worker.observers.evaluation import interval
from tests.parity.reference import load, mean_loss
from tests.processes import WITH_FAULTS, command_line, shardwise, started, wait_until
from tests.runs.project import assert_same_curve, last_step, processes_of, ranks_of, status, steps_of
from tests.tiny import save_model, token_rows

OVERFITS = ["train.steps=24", "optim.lr=1e-2", "optim.schedule=constant", "eval.every_steps=2", "checkpoint.keep=1"]
EXPORTS = "checkpoint.export_every_epochs=2"


def losses_of(run):
    return {line["step"]: line["eval_loss"] for line in read_evaluations(run / "metrics.jsonl")}


def plain_loss(folder):
    return pytest.approx(mean_loss(load(folder, "full"), token_rows(7, seed=1)), abs=1e-5)


def assert_models_are_those_evaluated(run):
    losses = losses_of(run)
    best = min(losses, key=losses.get)
    assert json.loads((run / "run.json").read_text())["best_step"] == best
    assert plain_loss(run / "best") == losses[best]
    assert {path.name for path in (run / "exports").iterdir()} == {
        f"step-{step}" for step in losses if step % 6 == 0 < step
    }
    for export in (run / "exports").iterdir():
        assert plain_loss(export) == losses[int(export.name.removeprefix("step-"))]
    return best


@pytest.fixture(scope="module")
def overfitted(project):
    project.train(project.folder / "overfitted", *OVERFITS, EXPORTS)
    return project.folder / "overfitted"


def test_the_best_model_outlives_its_checkpoint(project, overfitted, tmp_path):
    best, losses = assert_models_are_those_evaluated(overfitted), losses_of(overfitted)
    assert 0 < best < 18 and losses[24] > losses[best] + 0.1
    assert (plain_loss(project.folder / "model"), plain_loss(overfitted / "model")) == (losses[0], losses[24])
    assert [path.name for path in (overfitted / "checkpoints").iterdir()] == ["step-00000024"]
    shardwise("export", overfitted, "--best", "--output", tmp_path / "export")
    assert plain_loss(tmp_path / "export") == losses[best]


def test_the_plan_counts_the_models_that_are_kept(project, overfitted):
    disk = plan(str(project.recipe), [*OVERFITS, EXPORTS]).disk
    sizes = [path.stat().st_size for path in overfitted.rglob("model*.safetensors")]
    assert [disk.model] * disk.models == pytest.approx(sizes, rel=0.03)
    assert disk.peak == pytest.approx(2 * disk.checkpoint + sum(sizes), rel=0.03)


def test_patience_counts_across_a_stop_and_finishes_the_run(project, overfitted, tmp_path):
    run, best = tmp_path / "run", status(overfitted)["best_step"]
    project.train(run, *OVERFITS, "eval.patience=3", f"run.stop_after={best + 3}")
    assert "eval.patience=3 ends the run" in project.train(run, *OVERFITS, "eval.patience=3")
    found = status(run)
    assert (found["state"], found["step"], found["best_step"]) == ("finished", best + 6, best)
    assert plain_loss(run / "model") == losses_of(overfitted)[best + 6]
    project.train(run, *OVERFITS, "eval.patience=3")
    assert len(status(run)["launches"]) == 2


@pytest.mark.slow
def test_kills_and_changes_of_layout_lose_no_model(project, overfitted, tmp_path):
    """Each launch is killed as it has made some steps, and so while it evaluates, saves or exports."""
    run, settings = tmp_path / "run", [*OVERFITS, EXPORTS, "checkpoint.every_steps=3", "cluster.devices=2", WITH_FAULTS]
    layouts = ["strategy=zero3 offload=cpu", "strategy=fsdp_full_shard parallel.tensor=2", "strategy=zero2"]
    for layout, step in zip(layouts, (4, 7, 12), strict=True):
        stall = f"cluster.env.STALLS=1:step:{step + 1}:600"
        words = command_line("train", project.recipe, f"run.dir={run}", *settings, *layout.split(), stall)
        with started(words) as command:
            wait_until(lambda: last_step(run) >= step or command.poll() is not None)  # noqa: B023
            assert command.poll() is None, command.stdout.read()
            assert len(ranks_of(run)) == 2
            for process in [command, *processes_of(run)]:
                process.kill()
        best = BestFolder(run)
        assert plain_loss(best.path) == best.read().score
    project.train(run, *settings, "strategy=fsdp_full_shard", "parallel.pipeline=2")
    assert assert_models_are_those_evaluated(run) == status(overfitted)["best_step"]
    assert losses_of(run) == pytest.approx(losses_of(overfitted), abs=1e-4)
    keys = ("strategy", "cluster.devices", "offload", "parallel.tensor", "parallel.pipeline")
    assert [tuple(map(launch["layout"].get, keys)) for launch in status(run)["launches"]] == [
        ("zero3", 2, "cpu", 1, 1),
        ("fsdp_full_shard", 2, "none", 2, 1),
        ("zero2", 2, "none", 1, 1),
        ("fsdp_full_shard", 2, "none", 1, 2),
    ]
    assert len(list(run.glob("checkpoints/step-00000024/weights-*"))) == 2, "each rank writes a file"


@pytest.mark.slow
def test_a_run_that_only_gets_worse_has_the_base_as_its_best(project, tmp_path):
    output = project.train(tmp_path, "train.steps=2", "optim.lr=1", "optim.warmup_steps=0")
    assert "step 0 (the base model)" in output
    assert plain_loss(tmp_path / "best") == losses_of(tmp_path)[0]


@pytest.mark.slow
def test_evaluating_changes_no_dropout(project, tmp_path):
    model = save_model(tmp_path / "model", attention_dropout=0.3)
    settings = [f"model={model}", "train.steps=6", "optim.lr=1e-2", "method=lora", "method.dropout=0.3"]
    project.train(tmp_path / "often", *settings, "eval.every_steps=1")
    project.train(tmp_path / "never", *settings, "data.eval_path=null")
    assert_same_curve(steps_of(tmp_path / "often"), steps_of(tmp_path / "never"))
    assert losses_of(tmp_path / "often")[0] == plain_loss(model)


@pytest.mark.parametrize(
    ("total", "held_out", "every"), [(1, 5, 1), (30, 5, 3), (1000, 50, 100), (1000, 400, 160), (1000, 9000, 250)]
)
def test_the_default_interval(project, total, held_out, every):
    assert interval(project.config("run"), total, held_out) == every


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_at_any_point_leaves_a_whole_best_model(tmp_path, monkeypatch, renames):
    def replace(step):
        def write(draft):
            draft.mkdir()
            (draft / "weights").write_text(str(step))

        BestFolder(tmp_path / "run").replace(Best(step=step, select="eval_loss", scores={}), write)

    def rename_or_snapshot(path, target):
        if next(count) == renames:
            shutil.copytree(tmp_path / "run", tmp_path / "killed")
        return rename(path, target)

    (tmp_path / "run").mkdir()
    replace(1)
    count, rename = iter(range(99)), Path.rename
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_or_snapshot)
        patch.setattr(Path, "replace", rename_or_snapshot)
        replace(2)
    left = tmp_path / ("killed" if renames < 3 else "run")
    best = BestFolder(left)
    assert best.read().step == int((best.path / "weights").read_text()) == (2 if renames else 1)
    best.tidy()
    assert [path.name for path in left.iterdir()] == ["best"]
    assert int((left / "best/weights").read_text()) == best.read().step == (2 if renames else 1)
