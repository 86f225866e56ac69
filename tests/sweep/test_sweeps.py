import csv
import errno
import json
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from shardwise.commands.status import status
from shardwise.config import compose
from shardwise.config.sweep import compose_sweep
from shardwise.errors import UserError
from shardwise.files import spreadsheet_cell
from shardwise.hardware import machine
from shardwise.run.folder import RunFolder
from shardwise.run.metrics import append_metrics
from shardwise.sweep import results, start
from shardwise.sweep.index import is_sweep
from shardwise.sweep.results import stop_sweep, sweep_status
from shardwise.sweep.scheduler import Devices
from shardwise.sweep.start import sweep
from shardwise.sweep.trials import TrialPipeline
from tests.launchers.project import losses
from tests.processes import WITH_FAULTS, command_line, shardwise, wait_until
from tests.runs.project import contents
from tests.tiny import editing_state


@pytest.fixture
def dry_run(recipe, tmp_path, no_slurm):
    def dry_run(*settings, **options):
        return sweep(compose_sweep(recipe, [f"run.dir={tmp_path / 's'}", *settings]), dry_run=True, **options)

    return dry_run


def end(trial, state, loss, eval_loss=None):
    run = RunFolder(trial.dir)
    append_metrics(run.metrics_file, {"step": 1, "loss": loss, "tokens_per_s": 1, "seconds": 1})
    if eval_loss:
        append_metrics(run.metrics_file, {"step": 1, "eval_loss": eval_loss})
    with editing_state(run) as edited:
        edited.step = int(state == "finished")
        edited.state, edited.error = state, "=cmd|' /C calc'!A0" if state == "failed" else None


def test_impossible_trials_are_skipped_and_data_is_tokenised_once(dry_run, caplog):
    caplog.set_level("INFO")
    result = dry_run("strategy=ddp,zero2", "offload=none,cpu_optimizer", "optim.lr=1e-4,1e-3", "data.max_length=62")
    assert is_sweep(result.dir)
    assert [trial.state for trial in result.trials] == ["created"] * 6 + ["skipped"] * 2
    assert "strategy=ddp cannot do offload=cpu_optimizer" in result.trials[-1].error
    assert caplog.text.count("Tokenising the data") == 1
    for trial in result.trials[:6]:
        config = RunFolder(trial.dir).config()
        assert (config.optim.lr, config.strategy.name) == (
            float(trial.overrides["optim.lr"]),
            trial.overrides["strategy"],
        )
        assert RunFolder(trial.dir).state().learned["optim.lr"] == config.optim.lr


def test_a_model_that_cannot_be_read_is_skipped(dry_run, recipe, tmp_path):
    good = compose(recipe).model.name
    packed = shutil.copytree(good, tmp_path / "packed") / "config.json"
    packed.write_text(json.dumps(json.loads(packed.read_text()) | {"quantization_config": {"quant_method": "gptq"}}))
    result = dry_run(f"model.name={good},{packed.parent}")
    assert [trial.state for trial in result.trials] == ["created", "skipped"]
    assert "GPTQ" in result.trials[1].error


@pytest.mark.parametrize(
    ("settings", "message"),
    [("data.path=rows.jsonl,gone.jsonl", "no such file"), ("parallel.tensor=3,5", "No trial can run")],
)
def test_a_mistake_in_any_trial_writes_nothing(dry_run, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        dry_run(settings)
    assert not (tmp_path / "s").exists()


def test_ranking_and_results(dry_run):
    first, second, diverged, failed, _ = dry_run("optim.lr=1,2,3,4,5").trials
    end(first, "finished", 2.0)
    end(second, "finished", 1.0)
    end(diverged, "finished", float("nan"))
    end(failed, "failed", 0.1)
    result = sweep_status(first.dir.parent)
    assert [(trial.overrides["optim.lr"], trial.rank) for trial in result.trials] == [
        *[("2", 1), ("1", 2)],
        *[("3", None), ("5", None), ("4", None)],
    ]
    _, _, recipe, *overrides = shlex.split(result.best_command)
    assert compose(recipe, overrides).learned() == RunFolder(second.dir).config().learned()
    with (result.dir / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["optim.lr"], rows[0]["loss"], rows[-1]["error"][:2]) == ("2", "1.0", "'=")

    end(first, "finished", 2.0, eval_loss=3.0)
    end(second, "finished", 1.0, eval_loss=4.0)
    assert sweep_status(result.dir).best.dir == first.dir


@pytest.mark.parametrize(
    ("value", "cell"), [(-1e-05, "-1e-05"), ("-1+2", "'-1+2"), (" @a", "' @a"), ("\tx", "'\tx"), (None, "")]
)
def test_cells(value, cell):
    assert spreadsheet_cell(value) == cell


def test_changed_settings_are_refused_until_fresh(dry_run, recipe, tmp_path, monkeypatch):
    end(dry_run("optim.lr=1,2").trials[0], "stopped", 1.0)
    with pytest.raises(UserError, match="learns something else"):
        dry_run("optim.lr=1,2", "train.seed=5")
    before = contents(tmp_path)
    dry_run("optim.lr=1,2", "train.seed=5", fresh=True)
    assert contents(tmp_path) == before

    monkeypatch.setattr(start, "run_trials", lambda *_: None)
    result = sweep(compose_sweep(recipe, [f"run.dir={tmp_path / 's'}", "optim.lr=1,2", "train.seed=5"]), fresh=True)
    assert {trial.state for trial in result.trials} == {"created"}
    assert len(list(tmp_path.glob("s.*/sweep.json"))) == 1


def test_a_dry_run_leaves_begun_trials_alone_and_its_array_carries_the_change_over(dry_run):
    begun, waiting = dry_run("optim.lr=1,2").trials
    end(begun, "stopped", 1.0)
    before = contents(begun.dir)
    dry_run("optim.lr=1,2", "compute.precision=bf16")
    (array,) = dry_run("optim.lr=1,2", "compute.precision=bf16", submit=True).scripts
    assert contents(begun.dir) == before
    first, second = re.findall(r"^    (.*job.sbatch)$", array.read_text(), re.MULTILINE)
    assert second == str(waiting.dir / "launch/job.sbatch")
    assert "shardwise.commands.job adopt" in Path(first).read_text()


@pytest.mark.parametrize(
    ("setting", "ranks"), [("data.max_length=64,65", [1, 2]), ("data.max_length=20,64", [None] * 2)]
)
def test_only_losses_over_the_same_rows_are_ranked(dry_run, setting, ranks):
    for number, trial in enumerate(dry_run(setting, "data.eval_path=rows.jsonl", "data.overflow=drop").trials, 1):
        end(trial, "finished", 1.0, eval_loss=number)
    result = sweep_status(trial.dir.parent)
    assert [trial.rank for trial in result.trials] == ranks
    assert bool(result.not_comparable) == (result.best_command is None) == (ranks[0] is None)


def test_trials_skip_the_steps_that_they_can(dry_run, caplog):
    result = dry_run("train.steps=2,5", "run.skip_steps=[1,4]")
    assert [RunFolder(trial.dir).config().run.skip_steps for trial in result.trials] == [[1], [1, 4]]
    assert f"{result.trials[0].dir.name} does not skip step 4" in caplog.text


def test_one_damaged_trial_and_a_read_only_disk_hide_nothing(dry_run, monkeypatch):
    damaged, fine = dry_run("optim.lr=1,2").trials
    end(fine, "finished", 1.0)
    (damaged.dir / "run.json").write_text("")

    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(results, "write_csv", read_only)
    for result in (sweep_status(fine.dir.parent), stop_sweep(fine.dir.parent)):
        assert [(trial.dir, trial.state) for trial in result.trials] == [
            (fine.dir, "finished"),
            (damaged.dir, "failed"),
        ]
        assert f"{damaged.dir}/run.json is damaged" in result.trials[1].error


@pytest.mark.parametrize("text", ['{"method": "bayes"}', "program: train.py"])
def test_another_programs_sweep_file_is_left_alone(dry_run, tmp_path, text):
    (tmp_path / "s").mkdir()
    (tmp_path / "s/sweep.json").write_text(text)
    with pytest.raises(UserError, match="another program's"):
        dry_run("optim.lr=1,2")
    assert contents(tmp_path / "s") == {"sweep.json": text.encode()}


def test_one_array_for_each_shape(dry_run):
    result = dry_run("hardware=h100_80gb", "cluster.nodes=1,2", "optim.lr=1,2,3", "sweep.parallel=2", submit=True)
    one, two = (script.read_text() for script in result.scripts)
    assert "--nodes=1\n" in one and "--gpus-per-node=1\n" in one  # the fewest that fit
    assert "--nodes=2\n" in two and "--gpus-per-node=8\n" in two
    assert "--array=0-2%2\n" in one and "--array=0-2%2\n" in two


def test_trials_never_share_a_gpu(recipe, monkeypatch):
    run = TrialPipeline(dry_run=True, fresh=False).prepare(compose(recipe, ["cluster.devices=2"]))
    monkeypatch.setattr(machine, "gpus", lambda: [machine.Gpu("L4", 22)] * 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3")
    devices = Devices()
    assert [devices.take(run) for _ in range(3)] == [["7", "6"], ["5", "4"], None]
    devices.give_back(["7", "6"])
    assert devices.environment(run, devices.take(run), at_once=2)["CUDA_VISIBLE_DEVICES"] == "7,6"


@pytest.mark.slow
def test_local_sweep_survives_a_failure_and_ctrl_c_and_its_best_can_be_repeated(recipe, tmp_path):
    folder = tmp_path / "s"
    settings = [recipe, f"run.dir={folder}", WITH_FAULTS, "optim.lr=1e-5,1e-4,1e-2", "sweep.parallel=1"]
    shardwise("sweep", "--dry-run", *settings)
    broken, fine, slow = (trial.dir for trial in sweep_status(folder).trials)
    (broken / "crash").touch()
    (slow / "slow").touch()
    with subprocess.Popen(command_line("train", "-m", *settings)) as command:
        wait_until(lambda: status(slow).step or command.poll() is not None, pause=0.5)
        command.send_signal(signal.SIGINT)
    assert command.returncode == 130
    assert [status(run).state for run in (broken, fine, slow)] == ["failed", "finished", "stopped"]

    with subprocess.Popen(command_line("sweep", *settings, "optim.lr=1e-2,1e-4")) as command:
        wait_until(lambda: status(slow).state == "running" or command.poll() is not None, pause=0.5)
        shardwise("stop", folder)
    assert (command.returncode, status(slow).state, status(slow).launches[-1].reason) == (0, "stopped", "request")

    (slow / "slow").unlink()
    printed = shardwise("sweep", *settings, expect=1)
    assert "2 to run, 1 finished" in printed and "planted by the test" in printed
    assert len(status(fine).launches) == 1
    result = json.loads(shardwise("status", folder, "--json"))
    assert result["trials"][0]["dir"] == str(slow)

    again = shlex.split(result["best_command"])[1:]
    shardwise(*again)
    assert losses(again[-1].removeprefix("run.dir=")) == pytest.approx(losses(slow), rel=1e-5)
