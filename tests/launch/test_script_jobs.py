"""Scripts on a real SLURM."""

from pathlib import Path

import pytest

from shardwise.commands.status import status
from shardwise.sweep.results import sweep_status
from tests.launch.helpers import TRAINS, WAITS, ZERO3, assert_engine, starts
from tests.launchers.project import logs
from tests.launchers.sandbox import running_sandbox
from tests.processes import shardwise, wait_until

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def sandbox():
    with running_sandbox() as cluster:
        yield cluster


def submit(script, run, *settings):
    printed = shardwise("launch", script, "--submit", "hardware=cpu", f"run.dir={run}", *settings)
    assert f"Submitted job {status(run).job_id}\n" in printed
    return status(run).job_id


def test_zero3_on_two_nodes(sandbox, warm_jobs):
    submit(TRAINS, "run", *ZERO3, "cluster.nodes=2")
    sandbox.wait_until_empty()
    assert status("run").state == "finished", logs("run")
    for name in ("loop", "trainer"):
        assert_engine(name, "DeepSpeedEngine", stage=3, is_partitioned=True)


def test_the_warning_reaches_every_node_and_only_a_job_that_asks_is_requeued(sandbox):
    again = submit(WAITS, "again", "cluster.env.ACT=save", "cluster.nodes=2", "cluster.max_requeues=1")
    once = submit(WAITS, "once", "cluster.env.ACT=die")
    wait_until(lambda: starts("again", 0) and starts("again", 1) and starts("once"), 200)
    sandbox.run("scancel", "--batch", "--signal=USR1", again, once)
    sandbox.wait_until_empty()

    assert [launch.reason for launch in status("again").launches] == ["time_limit", "finished"], logs("again")
    assert all(Path(f"again/saved-{rank}").exists() for rank in range(2))
    assert {starts("again", rank)[0]["env"]["SLURMD_NODENAME"] for rank in range(2)} == {"node1", "node2"}
    assert [launch.reason for launch in status("once").launches] == ["time_limit"], logs("once")
    assert (status("again").state, status("once").state) == ("finished", "stopped")


def test_a_sweep_is_a_job_array_that_can_be_stopped(sandbox):
    settings = ["-m", "--submit", "hardware=cpu", "run.dir=sweep", "cluster.env.ACT='',save"]
    assert "Submitted job array" in shardwise("launch", WAITS, *settings)
    wait_until(lambda: all(starts(trial) for trial in Path("sweep").glob("ACT-*")), 200)
    shardwise("stop", "sweep")
    trials = sweep_status("sweep").trials
    assert [(trial.state, trial.job_id[-2:]) for trial in trials] == [("finished", "_0"), ("stopped", "_1")]
    assert (trials[1].dir / "saved-0").exists()
