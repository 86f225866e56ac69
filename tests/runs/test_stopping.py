"""Every way of asking a run to stop finishes the step, saves it, and leaves nothing behind."""

import signal
import subprocess

import psutil
import pytest

from shardwise.run.folder import RunFolder
from shardwise.run.launch_notes import LaunchNotes
from shardwise.run.lifecycle import Exit, Reason
from shardwise.run.record import held_record
from tests.processes import SHARDWISE, shardwise, started, wait_until
from tests.runs.project import assert_same_curve, last_step, processes_of, ranks_of, status, steps_of
from tests.warm import real_process


def assert_stopped_with_nothing_lost(project, run):
    found = status(run)
    assert found["state"] == "stopped"
    assert found["step"] == found["checkpoint_step"] == last_step(run)
    assert not (run / "model").exists()
    assert not processes_of(run)
    assert_same_curve(steps_of(run), project.unbroken(found["step"]))


def test_stop_after(project, stopped_run):
    assert_stopped_with_nothing_lost(project, stopped_run)
    assert status(stopped_run)["step"] == 4


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_to_the_command(project, stopped_run, number):
    with project.training(stopped_run) as command:
        command.send_signal(number)
        output = command.communicate(timeout=120)[0]
        assert_stopped_with_nothing_lost(project, stopped_run)
    assert command.returncode == 128 + number
    assert "Continuing from the checkpoint of step 4" in output
    assert "Traceback" not in output


def test_sigterm_to_one_rank(project, stopped_run):
    with project.training(stopped_run, "strategy=fsdp_full_shard", "cluster.devices=2") as command:
        ranks_of(stopped_run)[1].terminate()
        assert command.wait(120) == 0
        assert_stopped_with_nothing_lost(project, stopped_run)


@pytest.mark.slow
def test_sigterm_to_a_rank_that_is_still_starting(project, stopped_run):
    with started([SHARDWISE, "train", project.recipe, f"run.dir={stopped_run}", "cluster.devices=2"]) as command:
        wait_until(lambda: len(ranks_of(stopped_run)) == 2)
        ranks_of(stopped_run)[1].terminate()
        assert command.wait(240) == 0
    assert_stopped_with_nothing_lost(project, stopped_run)


def test_a_second_job_is_refused_and_the_stop_command_ends_the_first(project, stopped_run):
    with project.training(stopped_run) as command:
        (rank,) = ranks_of(stopped_run)
        rank.suspend()
        assert status(stopped_run)["state"] == "running"
        assert f"in use by process {real_process(psutil.Process(command.pid)).pid}" in project.train(
            stopped_run, expect=2
        )
        assert "in use by" in project.train(stopped_run, "--fresh", expect=2)
        with started([SHARDWISE, "stop", stopped_run]) as stop:
            wait_until((stopped_run / "stop").exists)
            rank.resume()
            assert "Stopped, with step" in stop.communicate(timeout=120)[0]
        assert command.wait(60) == 0
        assert_stopped_with_nothing_lost(project, stopped_run)
    assert "not running" in shardwise("stop", stopped_run)


def test_a_second_ctrl_c_quits_at_once(project, stopped_run):
    with project.training(stopped_run, cold=True) as command:
        ranks_of(stopped_run)[0].suspend()  # so it could never finish its step
        command.send_signal(signal.SIGINT)
        wait_until((stopped_run / "stop").exists)
        command.send_signal(signal.SIGINT)
        assert command.wait(60) == 130
        assert not processes_of(stopped_run)
    found = status(stopped_run)
    assert (found["state"], found["step"]) == ("stopped", 4)


@pytest.mark.slow
def test_a_closed_terminal(project, stopped_run):
    with project.training(stopped_run, cold=True) as command:
        command.stdout.close()
        command.send_signal(signal.SIGHUP)
        command.wait(120)
        assert_stopped_with_nothing_lost(project, stopped_run)


@pytest.mark.slow
def test_workers_save_and_leave_when_the_command_is_killed(project, stopped_run):
    with project.training(stopped_run, cold=True) as command:
        command.kill()
        wait_until(lambda: not processes_of(stopped_run))
    assert_stopped_with_nothing_lost(project, stopped_run)
    assert RunFolder(stopped_run).state().launches[-1].reason == "orphaned", "the supervisor has recorded it"


@pytest.mark.slow
def test_sigterm_ends_a_launcher_that_waits_for_another_node(project, tmp_path):
    project.train(tmp_path / "run", "--dry-run", "cluster.nodes=2", "cluster.devices=1", cold=True)
    with started(["bash", tmp_path / "run/launch/run.sh", 0, "127.0.0.1", 0]) as launcher:
        wait_until(psutil.Process(launcher.pid).net_connections)
        launcher.terminate()
        assert launcher.wait(20) == 143


@pytest.mark.slow
def test_a_second_ctrl_c_to_a_script_that_was_started_by_hand_is_no_failure(project, tmp_path):
    project.train(run := tmp_path / "run", "--dry-run", cold=True)
    with started(["bash", run / "launch/run.sh"], stdout=subprocess.DEVNULL) as script:
        wait_until(lambda: last_step(run) >= 2)
        ranks_of(run)[0].suspend()
        wait_until(lambda: script.send_signal(signal.SIGINT) or script.poll() is not None, timeout=60, pause=1)
    assert (status(run)["state"], status(run)["launches"][0]["reason"]) == ("stopped", "signal")


def test_a_run_is_finished_while_its_samples_are_still_being_written(stopped_run):
    with held_record(RunFolder(stopped_run)) as record:
        notes = LaunchNotes.of(stopped_run, "next").open()
        record.starting(None)
        assert status(stopped_run)["state"] == "running"
        notes.write_exits("rank-0", Exit(0, Reason.FINISHED))
        assert status(stopped_run)["state"] == "finished"
