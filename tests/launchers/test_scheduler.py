"""The job script and the commands around it, on a real SLURM. A few lines of shell stand in for the workers."""

import shlex
import sys

import pytest

from shardwise.commands.status import status
from shardwise.commands.stop import stop
from shardwise.commands.submit import submit
from shardwise.commands.train import train
from shardwise.config import compose
from shardwise.config.sweep import compose_sweep
from shardwise.errors import UserError
from shardwise.hardware import machine
from shardwise.hardware.target import with_target
from shardwise.launchers.program import Program
from shardwise.launchers.slurm.batch_scripts import held_once
from shardwise.launchers.slurm.jobs import read_job
from shardwise.launchers.slurm.partitions import on_cluster
from shardwise.launchers.slurm.queue import job_log
from shardwise.run.folder import RunFolder
from shardwise.run.submission import read_submission
from shardwise.sweep.results import stop_sweep
from shardwise.sweep.start import sweep
from tests.launchers.project import logs
from tests.launchers.sandbox import running_sandbox
from tests.launchers.stand_ins import end_as
from tests.processes import wait_until
from tests.tiny import editing_state

pytestmark = pytest.mark.system

AS_FIRST_RELEASE = """
import json
from pathlib import Path

state, when = json.loads(Path("run.json").read_text()), "2026-01-01T00:00:00Z"
state["launches"].append({"started": when, "ended": when, "from_step": 0, "reason": "time_limit"})
Path("run.json").write_text(json.dumps(state | {"state": "stopped"}))
"""


@pytest.fixture(scope="module")
def sandbox():
    with running_sandbox(nodes=16) as cluster:
        yield cluster


@pytest.fixture
def config(sandbox, recipe, tmp_path):
    yield lambda *settings: compose(recipe, [f"run.dir={tmp_path / 'run'}", *settings])
    sandbox.run("scancel", "--user=root")


@pytest.fixture
def cuda_torch(monkeypatch):
    monkeypatch.setattr(machine, "torch_backend", lambda: "cuda")
    monkeypatch.setattr(machine, "gpus", list)


def run_with(sandbox, config, shell):
    """Submits the script by hand, with `shell` as its run.sh, and waits for its end."""
    result = submit(config, dry_run=True)
    (result.dir / "launch" / "run.sh").write_text(f"cd {shlex.quote(str(result.dir))}\n{shell}\n")
    sandbox.run("sbatch", result.scripts[0])
    sandbox.wait_until_empty()
    return status(result.dir)


@pytest.mark.parametrize("nodes", [1, 4, 16])
@pytest.mark.parametrize("option", ["gpus-per-node", "gres"])
def test_gpu_scripts_are_accepted(sandbox, config, cuda_torch, nodes, option):
    result = submit(config("hardware=auto", f"cluster.nodes={nodes}", f"cluster.gpu_option={option}"), dry_run=True)
    planned = RunFolder(result.dir).config()
    assert (planned.hardware.name, planned.cluster.devices, planned.hardware.host_gib) == ("h100_80gb", 4, 256)
    assert "h100:4\n" in result.scripts[0].read_text()
    sandbox.run("sbatch", "--test-only", result.scripts[0])


def test_each_task_gets_its_rank_and_its_nodes_gpus_and_cores(sandbox, config, cuda_torch):
    shell = 'echo "task $1 $2 $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK ${TRITON_CACHE_DIR##*/}"'
    printed = logs(run_with(sandbox, config("hardware=auto", "cluster.nodes=2"), shell).dir)
    assert "task 0 node1 node1 0,1,2,3 32 triton" in printed
    assert "task 1 node1 node2 0,1,2,3 32 triton" in printed


def test_auto_means_cpu_for_a_cpu_build(config, monkeypatch, caplog):
    monkeypatch.setattr(machine, "torch_backend", lambda: None)
    assert on_cluster(config("hardware=auto")).hardware.is_cpu
    assert "CPU build" in caplog.text


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ("cluster.partition=nope", "cluster.partition to one of gpu, urgent"),
        ("cluster.time=9-00:00:00", "Change cluster.time"),
        ("cluster.nodes=17", "cluster.nodes=17: the partition has 16"),
        ("hardware=h100_80gb cluster.devices=8", "cluster.devices=8: .* have 4 GPUs"),
        ("cluster.memory_per_device_gib=9999", "cluster.memory_per_device_gib"),
        ("cluster.sbatch=--no-such-option", "Change cluster.sbatch"),
        ("cluster.sbatch=--constraint=nope", "Change cluster.sbatch"),
    ],
)
def test_refusal_names_the_key_and_leaves_nothing(config, tmp_path, settings, fix):
    with pytest.raises(UserError, match=f"(?s)SLURM refused the job.*{fix}"):
        submit(config(*settings.split()))
    assert not (tmp_path / "run").exists()


def test_waiting_job_is_shown_guards_its_folder_and_can_be_stopped(sandbox, config):
    waiting = config("cluster.sbatch=--begin=now+1hour")
    result = submit(waiting)
    assert result.state == "queued"
    wait_until(lambda: status(result.dir).job.reason == "BeginTime", pause=0.5)
    for again in (submit, train):
        with pytest.raises(UserError, match=f"in use by SLURM job {result.job_id}"):
            again(waiting, fresh=True)
    assert stop(result.dir).state == "stopped"
    assert sandbox.job_state(result.job_id) == "CANCELLED"

    sandbox.run("scancel", submit(waiting).job_id)
    assert status(result.dir).state == "stopped"


def test_another_job_with_the_same_id_is_left_alone(sandbox, config):
    result = submit(config(), dry_run=True)
    other = sandbox.run("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    with editing_state(RunFolder(result.dir)) as state:
        state.state, state.job_id = "queued", other
    assert stop(result.dir).job is None
    assert sandbox.job_state(other) == "PENDING"


def test_failed_task_ends_the_job_and_a_crash_does_not_loop(sandbox, config):
    setup = 'if ((node_rank == 1)); then echo "ImportError: no libcuda" >&2; exit 1; fi; sleep 1000'
    result = submit(config("cluster.nodes=2", f"cluster.setup={setup}"), dry_run=True)
    script = result.scripts[0]  # srun drops the line now and then; here it always does
    script.write_text(script.read_text().replace("step=(srun ", "step=(srun --output=/dev/null "))
    sandbox.run("sbatch", script)
    sandbox.wait_until_empty()
    result = status(result.dir)
    assert (result.state, result.job.state, result.job.restarts) == ("failed", "FAILED", 0)
    assert result.error == "ImportError: no libcuda"
    assert result.log == job_log(result.dir, result.job_id)


def test_failure_is_requeued_when_a_node_no_longer_answers(sandbox, config):
    """On a real cluster the workers fail minutes before SLURM gives the node up."""
    result = submit(config("cluster.nodes=2", "cluster.sbatch=--exclude=node[1-12]"), dry_run=True)
    (result.dir / "launch" / "run.sh").write_text("exit 1")
    pause = 'touch "$run/failed"; until [[ -e $run/go ]]; do sleep 0.2; done\n'
    script, end = result.scripts[0], '"${bookkeeping[@]}" end'
    script.write_text(script.read_text().replace(end, pause + end))
    sandbox.run("sbatch", script)
    wait_until((result.dir / "failed").exists, pause=0.5)
    sandbox.control("power-off", "node14")
    (result.dir / "go").touch()
    sandbox.wait_until_empty()
    assert "The job lost a node. It goes back into the queue" in logs(result.dir)
    assert (status(result.dir).state, status(result.dir).job.restarts) == ("failed", 1)  # the second time is a crash
    sandbox.control("power-on", "node14")


def test_the_first_releases_job_script_still_finds_its_bookkeeping(sandbox, config):
    result = submit(config("train.steps=2"), dry_run=True)
    lines = result.scripts[0].read_text().replace("shardwise.commands.job", "shardwise.api.job").splitlines(True)
    result.scripts[0].write_text("".join(line for line in lines if "SHARDWISE_LAUNCH" not in line))
    (result.dir / "launch/run.sh").write_text("exit 1 # without a supervisor, so it has to be written anew")
    submission = read_submission(folder := RunFolder(result.dir))
    submission.model_copy(update={"code": {"shardwise": "0.1.0+first"}}).write(folder)
    sandbox.run("sbatch", result.scripts[0])
    sandbox.wait_until_empty()
    assert (folder.state().state, status(result.dir).job.state) == ("finished", "COMPLETED"), logs(result.dir)


def test_the_first_releases_workers_are_requeued_on_their_word_in_run_json(sandbox, config):
    result = run_with(sandbox, config("cluster.max_requeues=1"), shlex.join([sys.executable, "-c", AS_FIRST_RELEASE]))
    assert (result.state, result.job.restarts) == ("stopped", 1)
    assert [launch.reason for launch in result.launches] == ["time_limit"] * 2


def test_hang_is_requeued_within_the_bound(sandbox, config):
    result = run_with(sandbox, config("cluster.max_requeues=1"), end_as("hang"))
    assert (result.state, result.job.restarts) == ("failed", 1)
    assert "cluster.max_requeues=1" in result.error


def test_slurm_warns_in_time_and_a_limit_too_short_for_a_step_ends_the_job(sandbox, config):
    # With the warning due from the start, it comes with SLURM's next look at the clock, within 30 s.
    shell = "((SLURM_RESTART_COUNT)) || until [[ $(cat stop) == time_limit ]]; do sleep 1; done 2>/dev/null\n"
    result = run_with(sandbox, config("cluster.time=10", "cluster.warn_seconds=580"), shell + end_as("time_limit"))
    assert (result.state, result.job.restarts) == ("failed", 2)
    assert "Raise cluster.time" in result.error


def test_unknown_interface_is_reported_with_those_that_exist(sandbox, config):
    result = submit(config("cluster.nodes=2", "cluster.env.NCCL_SOCKET_IFNAME=ib"))
    sandbox.wait_until_empty()
    assert "NCCL_SOCKET_IFNAME=ib names no network interface. This node has lo, eth0." in status(result.dir).error


def test_failed_tokenising_job_fails_the_run(sandbox, config, tmp_path):
    (tmp_path / "bad.jsonl").write_text("{not json\n")
    result = submit(config(f"data.path={tmp_path / 'bad.jsonl'}", "cluster.login_data_mib=0"))
    sandbox.wait_until_empty()
    result = status(result.dir)
    assert (result.state, result.job.state) == ("failed", "CANCELLED")
    assert "bad.jsonl" in result.error


def test_profile_reaches_every_rank(sandbox, config, tmp_path):
    (tmp_path / "show.py").write_text(
        "import os, sys\n"
        "names = 'RANK GREETING LOADED WRAPPED MASTER_ADDR TRITON_CACHE_DIR'.split()\n"
        "os.write(1, (repr([*map(os.getenv, names), *sys.argv[1:]]) + '\\n').encode())\n"
    )
    (tmp_path / "site.yaml").write_text(
        "nodes: 2\nsetup: [export LOADED=yes]\n"
        f"container: env WRAPPED=yes PATH={shlex.quote(sys.prefix)}/bin:$PATH\n"
        f"env:\n  GREETING: it's $HOME\n  PYTHONPATH: {tmp_path}\n  TRITON_CACHE_DIR: /mine\n"
    )
    folder = tmp_path / '100% "odd" #\''
    placed = with_target(on_cluster(config(f"cluster={tmp_path / 'site.yaml'}")))
    with held_once(Program(placed, folder, "show")) as job:
        pass
    wait_until(lambda: read_job(job).has_ended, pause=0.5)
    assert read_job(job).state == "COMPLETED", logs(folder)
    for rank in "01":
        shown = [rank, "it's $HOME", "yes", "yes", "node1", "/mine", str(folder)]
        assert repr(shown) in job_log(folder, job).read_text()


def test_one_array_a_shape_is_submitted_once_and_stopped(sandbox, config, recipe, tmp_path):
    settings = [f"run.dir={tmp_path}/s", "cluster.nodes=1,2,17", "optim.lr=1e-4,1e-3", "cluster.sbatch=--hold"]
    spec = compose_sweep(recipe, settings)
    result = sweep(spec, submit=True)
    assert len(result.job_ids) == 2
    assert [trial.state for trial in result.trials] == ["queued"] * 4 + ["skipped"] * 2
    assert {trial.job_id for trial in result.trials[:4]} == {f"{job}_{i}" for job in result.job_ids for i in "01"}
    assert "Lower cluster.nodes=17" in result.trials[-1].error
    assert sweep(spec, submit=True).job_ids == []
    assert {trial.state for trial in stop_sweep(spec.dir).trials} == {"stopped", "skipped"}
    assert not sandbox.run("squeue", "--noheader")
