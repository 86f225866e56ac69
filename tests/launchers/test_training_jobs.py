"""Real training on a real SLURM, against the curve of one unbroken process."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.commands.status import status
from shardwise.run.folder import RunFolder
from shardwise.sweep.results import sweep_status
from tests.launchers.project import STEPS, logs, losses
from tests.launchers.sandbox import running_sandbox
from tests.processes import WITH_FAULTS, shardwise, wait_until

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]

FEW = 6


@pytest.fixture(scope="module")
def sandbox():
    with running_sandbox(nodes=3) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def empty_queue(sandbox):
    yield
    sandbox.run("scancel", "--user=root")
    sandbox.wait_until_empty()


@pytest.fixture(scope="module")
def curve(recipe):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHON_EXEC", raising=False)  # as in `warm_jobs`
        shardwise("train", recipe, "run.dir=reference")
    return losses("reference")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def submit(recipe):
    def submit(run, *settings):
        printed = shardwise("submit", recipe, f"run.dir={run}", WITH_FAULTS, *settings)
        assert f"Submitted job {status(run).job_id}\n" in printed
        return status(run).job_id

    return submit


def wait_for_steps(run, launch, count=2):
    """Until that launch, counted from 1, has made some steps."""

    def reached():
        now = status(run)
        assert now.state in ("queued", "running"), logs(run)
        return len(now.launches) == launch and now.step >= now.launches[-1].from_step + count and now

    return wait_until(reached, pause=0.5)


def assert_on_curve(sandbox, run, curve, state="finished"):
    sandbox.wait_until_empty()
    assert status(run).state == state, logs(run)
    assert losses(run) == pytest.approx(curve, rel=1e-5)


@pytest.mark.parametrize(
    "layout",
    [
        "strategy=zero3",
        "strategy=fsdp_hybrid_shard cluster.devices=2",
        "strategy=fsdp_hybrid_shard cluster.devices=2 parallel.pipeline=2",
    ],
)
@pytest.mark.usefixtures("warm_jobs")
def test_two_nodes_match_one_process(sandbox, submit, run, curve, layout):
    job = submit(run, "cluster.nodes=2", f"run.stop_after={FEW}", *layout.split())
    assert_on_curve(sandbox, run, curve[:FEW], "stopped")
    assert sandbox.job_state(job) == "COMPLETED"


def test_job_outlives_its_time_limit_a_preemption_and_a_dead_node(sandbox, submit, run, curve):
    (run / "slow").touch()
    job = submit(run, "cluster.nodes=2", "strategy=fsdp_full_shard")

    wait_for_steps(run, launch=1)
    sandbox.run("scancel", "--batch", "--signal=USR1", job)
    wait_for_steps(run, launch=2)
    sandbox.run("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--wrap=true")
    wait_for_steps(run, launch=3)
    node = sandbox.run("scontrol", "show", "hostnames", status(run).job.nodes).split()[-1]
    sandbox.control("power-off", node)
    wait_for_steps(run, launch=4, count=1)
    (run / "slow").unlink()

    assert_on_curve(sandbox, run, curve)
    sandbox.control("power-on", node)
    result = status(run)
    assert result.job.restarts == 3
    warned, preempted, lost, last = result.launches
    assert (warned.reason, preempted.reason, last.reason) == ("time_limit", "preempted", "finished")
    assert 0 < preempted.from_step < lost.from_step == last.from_step
    made = list(map(int, (run / "steps-found").read_text().split()))
    assert made[:3] == [0, preempted.from_step, lost.from_step]  # no step was lost
    assert made[3] > last.from_step


def test_survivor_on_a_lost_node_cannot_write(sandbox, submit, run, curve):
    (run / "slow").touch()
    submit(run, "train.steps=600", "optim.schedule=constant")
    node = wait_for_steps(run, launch=1).job.nodes
    sandbox.control("unplug", node)
    wait_until(lambda: "Another job has taken over" in logs(run), pause=0.5)
    assert wait_for_steps(run, launch=2).job.nodes != node
    sandbox.control("plug", node)

    # The second attempt also shows that `stop` saves, and stays stopped.
    assert "Stopped, with step" in shardwise("stop", run)
    result = status(run)
    assert (result.state, result.job.state, result.job.restarts) == ("stopped", "COMPLETED", 1)
    assert len(losses(run)) == result.checkpoint_step == result.step


def test_cancelled_job_saves_and_stays_cancelled(sandbox, submit, run):
    (run / "slow").touch()
    job = submit(run)
    wait_for_steps(run, launch=1)
    sandbox.run("scancel", job)
    sandbox.wait_until_empty()
    result = json.loads(shardwise("status", run, "--json"))
    assert (result["state"], result["job"]["state"], result["job"]["restarts"]) == ("stopped", "CANCELLED", 0)
    assert result["checkpoint_step"] == len(losses(run)) < STEPS


def test_queued_job_keeps_its_settings_and_steps_down_when_out_of_memory(sandbox, submit, tmp_path, curve):
    """Also with the data tokenised by a job of its own, in a folder whose name tries every kind of quoting."""
    run, rows = tmp_path / 'it\'s "a" $(run) `x` %j \\ #\né', tmp_path / "rows.jsonl"
    run.mkdir()
    (run / "no_memory").touch()
    rows.write_text(Path("rows.jsonl").read_text())
    job = submit(run, f"data.path={rows}", "cluster.login_data_mib=0", "cluster.sbatch=--hold")
    wait_until(lambda: RunFolder(run).state().inputs, pause=0.5)
    wait_until(lambda: sandbox.run("squeue", "--noheader", "--format=%i") == job, pause=0.5)
    rows.write_text("changed")
    assert "JobHeldUser" in shardwise("status", run)
    sandbox.run("scontrol", "release", job)

    assert_on_curve(sandbox, run, curve)
    first, second = status(run).launches
    assert first.reason == "out_of_memory"
    assert first.layout != second.layout
    assert f"{rows} changed after this job was submitted" in logs(run)


def test_train_uses_the_allocation_that_it_is_in(sandbox, recipe, run, curve):
    command = [sys.executable, "-m", "shardwise", "train", recipe, f"run.dir={run}", f"run.stop_after={FEW}"]
    sandbox.run("salloc", "--nodes=2", *command)
    assert_on_curve(sandbox, run, curve[:FEW], "stopped")
    assert status(run).launches[0].layout["cluster.nodes"] == 2


@pytest.mark.usefixtures("warm_jobs")
def test_array_is_ranked_and_only_the_failed_trial_runs_again(sandbox, recipe, run):
    settings = [recipe, f"run.dir={run}", WITH_FAULTS, "train.steps=8", "data.eval_fraction=0.2", "sweep.parallel=2"]
    settings += ["optim.lr=1e-5,1e-2", "train.batch_size=4,8"]
    (script,) = shlex.split(shardwise("submit", "-m", "--dry-run", *settings).splitlines()[-1])[1:]
    assert "#SBATCH --array=0-3%2\n" in Path(script).read_text()
    broken = sweep_status(run).trials[0].dir
    (broken / "crash").touch()
    assert shardwise("sweep", "--submit", *settings).count("Submitted job array") == 1
    sandbox.wait_until_empty()
    assert [trial.state for trial in sweep_status(run).trials] == ["finished"] * 3 + ["failed"]
    assert "ZeroDivisionError on rank 0: planted" in shardwise("status", run)
    assert status(broken).job.restarts == 0

    (broken / "crash").unlink()
    assert "1 to run, 3 finished" in shardwise("sweep", "--submit", *settings)
    sandbox.wait_until_empty()
    trials = sweep_status(run).trials
    assert [trial.rank for trial in trials] == [1, 2, 3, 4]
    assert [trial.eval_loss for trial in trials] == sorted(trial.eval_loss for trial in trials)
    assert [len(status(trial.dir).launches) for trial in trials] == [1 + (trial.dir == broken) for trial in trials]


@pytest.mark.usefixtures("warm_jobs")
def test_halving_goes_from_rung_to_rung_in_the_queue_and_its_best_is_scored_there(sandbox, recipe, run, curve):
    settings = [recipe, f"run.dir={run}", "data.eval_path=rows.jsonl", "optim.lr=1e-6,1e-5,1e-3", "sweep.halving=3"]
    assert "waits for them" in shardwise("sweep", "--submit", *settings)
    sandbox.wait_until_empty()
    best, *others = sweep_status(run).trials
    assert [(trial.standing, trial.step) for trial in others] == [("cut", STEPS // 3)] * 2
    assert_on_curve(sandbox, best.dir, curve)
    assert (run / "report.html").stat().st_mtime > (best.dir / "model").stat().st_mtime

    evaluate = ["evaluate", best.dir, "--best", "--submit", "--json", "cluster.nodes=2"]
    assert "job_id" in json.loads(shardwise(*evaluate, stderr=subprocess.DEVNULL))
    sandbox.wait_until_empty()
    scores = json.loads(shardwise(*evaluate, stderr=subprocess.DEVNULL))
    assert scores["tuned"]["loss"] == pytest.approx(best.score, abs=1e-5)
