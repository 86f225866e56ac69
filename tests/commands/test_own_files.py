"""Shardwise changes only what it wrote."""

import json
import os
import shutil
import time

import pytest

from shardwise.checkpoint.format import list_checkpoints
from shardwise.commands.pipeline import Pipeline
from shardwise.commands.status import status
from shardwise.commands.stop import stop
from shardwise.commands.submit import submit
from shardwise.commands.train import train
from shardwise.commands.write import write_run
from shardwise.doctor.measure import measure_nodes
from shardwise.errors import UserError
from shardwise.files import drafted
from shardwise.run import lock
from shardwise.run.folder import OWN_NAMES, RunFolder
from shardwise.run.lock import RunLock
from tests.processes import run
from tests.runs.project import assert_same_curve, contents, ranks_of, steps_of
from tests.tiny import editing_state


def write(config, fresh=False):
    """All that `train` does before it starts the workers."""
    with write_run(Pipeline(fresh=fresh).prepare(config)):
        pass


@pytest.mark.parametrize("name", OWN_NAMES)
@pytest.mark.parametrize("fresh", [False, True])
def test_a_folder_with_one_of_a_runs_names_is_refused(project, tmp_path, name, fresh):
    (tmp_path / name).write_text('{"format": 1}')
    with pytest.raises(UserError, match=f"is not a run, but already has {name}"):
        train(project.config(tmp_path), dry_run=True, fresh=fresh)
    assert contents(tmp_path) == {name: b'{"format": 1}'}


def test_a_run_writes_no_other_names(project):
    assert {path.name for path in project.stopped_run.iterdir()} <= set(OWN_NAMES)


def test_an_input_may_not_lie_where_the_run_writes(project, tmp_path):
    write(project.config(tmp_path))
    data = shutil.copy(project.folder / "train.jsonl", tmp_path / "samples.json")
    assert status(tmp_path).samples == []
    with pytest.raises(UserError, match=r"samples\.json, which is one of its inputs"):
        write(project.config(tmp_path, f"data.path={data}"))


def test_what_a_user_put_in_a_checkpoint_or_the_skeleton_is_moved(project, stopped_run, tmp_path):
    old = list_checkpoints(stopped_run / "checkpoints")[-1]
    (old.path / "notes.txt").write_text("mine")
    old.remove()
    assert contents(stopped_run / "checkpoints/kept-step-00000002") == {"notes.txt": b"mine"}
    assert not old.path.exists()

    write(project.config(tmp_path / "new"))
    (tmp_path / "new/skeleton/notes.txt").write_text("mine")
    shutil.copytree(tmp_path / "new/skeleton", tmp_path / "new/.skeleton")
    write(project.config(tmp_path / "new"))
    assert contents(tmp_path / "new/exports/kept-skeleton") == {"notes.txt": b"mine"}
    assert (tmp_path / "new/.skeleton/notes.txt").exists()


@pytest.mark.slow
def test_a_model_folder_that_was_made_during_training_is_moved(project, tmp_path):
    with project.training(tmp_path, "train.steps=200") as command:
        (rank,) = ranks_of(tmp_path)
        rank.suspend()
        (tmp_path / "model").mkdir()
        (tmp_path / "model/README.md").write_text("mine")
        rank.resume()
        assert command.wait(120) == 0
    assert contents(tmp_path / "exports/kept-model") == {"README.md": b"mine"}
    assert (tmp_path / "model/model.safetensors").exists()


def test_fresh_moves_the_run_aside_and_a_linked_one_stays_on_its_disk(project, stopped_run, tmp_path):
    link = tmp_path / "home/link"
    link.parent.mkdir()
    link.symlink_to(stopped_run)
    write(project.config(link, "optim.lr=1"), fresh=True)
    (aside,) = tmp_path.glob("run.*")
    assert (status(aside).step, status(stopped_run).step, link.resolve()) == (4, 0, stopped_run)
    assert list(link.parent.iterdir()) == [link]


@pytest.mark.parametrize(
    "setting",
    [
        "data.path={run}/a.jsonl",
        "data.path=[{run}/a.jsonl]",
        "data.eval_path={run}/../*/a.jsonl",
        "data.path={run}/b.jsonl",
    ],
)
def test_fresh_does_not_move_an_input(project, stopped_run, setting):
    shutil.copy(project.folder / "train.jsonl", stopped_run / "a.jsonl")
    (stopped_run / "b.jsonl").symlink_to(project.folder / "train.jsonl")
    with pytest.raises(UserError, match="--fresh would move"):
        train(project.config(stopped_run, setting.format(run=stopped_run)), dry_run=True, fresh=True)


def test_fresh_does_not_move_the_working_folder(project, stopped_run, monkeypatch):
    monkeypatch.chdir(stopped_run)
    with pytest.raises(UserError, match="--fresh would move"):
        train(project.config(stopped_run), dry_run=True, fresh=True)


@pytest.mark.parametrize("command", [train, submit])
@pytest.mark.parametrize("fresh", [False, True])
def test_a_dry_run_changes_nothing_about_a_run_that_has_begun(
    project, stopped_run, tmp_path, monkeypatch, command, fresh
):
    monkeypatch.setenv("PATH", "")
    before = contents(tmp_path)
    command(project.config(stopped_run, "compute.precision=bf16", "train.steps=200000"), dry_run=True, fresh=fresh)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("fresh", [False, True])
def test_the_script_of_a_dry_run_carries_its_settings_over(project, stopped_run, fresh):
    script = train(
        project.config(stopped_run, "strategy=zero1", "cluster.setup=exit 7"), dry_run=True, fresh=fresh
    ).script
    assert run(["bash", script]).returncode == 7
    assert RunFolder(stopped_run).config().strategy.name == "zero1"
    assert (stopped_run / "launch/deepspeed.json").is_file()
    assert (status(stopped_run).step, len(list(stopped_run.parent.glob("run.*")))) == ((0, 1) if fresh else (4, 0))


@pytest.mark.slow
def test_a_run_continues_by_the_script_of_a_dry_run(project, stopped_run):
    printed = project.train(stopped_run, "--dry-run", "compute.micro_tokens=64", "run.stop_after=6")
    assert run(printed.splitlines()[-1].split()).returncode == 0
    assert_same_curve(steps_of(stopped_run), project.unbroken(6))
    assert status(stopped_run).launches[-1].layout["compute.micro_tokens"] == 64


@pytest.fixture
def queued_run(project, tmp_path, monkeypatch):
    """Submitted as job 7, on a cluster whose controller has stopped answering since."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    folder = RunFolder(submit(project.config(tmp_path / "run"), dry_run=True).dir)
    with editing_state(folder) as state:
        state.state, state.job_id = "queued", "7"
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/squeue").write_text("#!/bin/sh\necho 'Socket timed out' >&2; exit 1\n")
    (tmp_path / "bin/squeue").chmod(0o755)
    return folder.path


@pytest.mark.parametrize(
    "command", [train, submit, lambda config: train(config, fresh=True), lambda config: stop(config.run.dir)]
)
def test_no_answer_from_slurm_is_not_taken_for_an_empty_queue(project, queued_run, command):
    before = contents(queued_run)
    with pytest.raises(UserError, match=r"SLURM job 7 may still be using .*Socket timed out"):
        command(project.config(queued_run))
    assert contents(queued_run) == before


def test_a_copy_has_neither_the_lock_nor_the_job_of_the_original(project, queued_run, tmp_path):
    with RunLock(queued_run).held():
        copy = shutil.copytree(queued_run, tmp_path / "copy")
        assert train(project.config(copy), dry_run=True).dir == copy
        (tmp_path / "link").symlink_to(queued_run)
        with pytest.raises(UserError, match="in use"):
            RunLock(tmp_path / "link").check_free()


def test_a_holder_whose_clock_is_behind_keeps_the_lock_while_it_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.01)
    file = tmp_path / "lock.json"
    file.write_text(json.dumps({"token": "theirs", "host": "another-node", "processes": [[1, 0]]}))

    def beat(seconds_behind):
        os.utime(file, (time.time() - seconds_behind,) * 2)

    beat(300)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="in use by process 1 on another-node"):
        patch.setattr(lock, "time", type("Clock", (), {**vars(time), "sleep": lambda _: beat(290)}))
        RunLock(tmp_path).check_free()
    RunLock(tmp_path).check_free()


def test_the_doctor_writes_over_its_own_sheets_only(project, tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    with pytest.raises(UserError, match="is not a sheet that `doctor` wrote"):
        next(measure_nodes(project.config(tmp_path / "run"), True, tmp_path / "recipe.yaml"))
    assert contents(tmp_path) == {"recipe.yaml": b"mine"}


def test_a_draft_that_fails_leaves_nothing_and_never_replaces_a_folder_with_files(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/file").write_text("mine")
    with pytest.raises(OSError, match="not empty"), drafted(tmp_path / "target") as draft:
        draft.mkdir()
    assert contents(tmp_path) == {"target": False, "target/file": b"mine"}
