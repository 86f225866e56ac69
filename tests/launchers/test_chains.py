"""Chains of jobs on a real SLURM."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from shardwise.commands.status import status
from tests.launchers.project import logs, losses
from tests.launchers.sandbox import sandbox
from tests.processes import WITH_FAULTS, command_line, shardwise, started, wait_until

__all__ = ["sandbox"]
pytestmark = [pytest.mark.system, pytest.mark.timeout(1800), pytest.mark.usefixtures("warm_jobs")]

SCRIPT = "import os, sys; open(sys.argv[2], 'w').write(str(os.path.isdir(sys.argv[1])))"


def test_a_whole_project_is_queued_at_once(sandbox, recipe, tmp_path, monkeypatch):
    """The first stage's data is tokenised by an array, and its job is requeued while the others wait."""
    monkeypatch.setenv("SHARDWISE_SHARD_BYTES", "300")
    first, second, script = (tmp_path / name for name in ("first", "second", "script"))
    (rows := tmp_path / "rows.jsonl").write_text(Path("rows.jsonl").read_text())
    (tmp_path / "script.py").write_text(SCRIPT)
    first.mkdir()
    (first / "slow").touch()
    stage = [recipe, f"data.path={rows}", "train.steps=8"]
    shardwise("submit", *stage, f"run.dir={first}", WITH_FAULTS, "cluster.login_data_mib=0", "cluster.sbatch=--hold")
    later = [recipe, f"model={first}", "method=lora", "train.steps=3"]
    assert f"It waits for {first}" in shardwise("submit", *later, f"run.dir={second}", "--after", first)
    evaluate = ["evaluate", second, "data.eval_path=rows.jsonl", "--after", second, "--json"]
    queued = [json.loads(shardwise(*evaluate, stderr=subprocess.DEVNULL)) for _ in range(2)]
    assert queued[0] == queued[1]
    own = [tmp_path / "script.py", "hardware=cpu", f"run.dir={script}", "--after", second]
    shardwise("launch", *own, "--", second / "model", tmp_path / "seen")

    wait_until(lambda: status(second).job.reason and status(script).job.reason, pause=0.5)  # the scheduler's next pass
    listed = {Path(run["dir"]).name: run for run in json.loads(shardwise("list", tmp_path, "--json"))}
    assert {name: (run["state"], run["job"]["reason"]) for name, run in listed.items() if run["after"]} == {
        "second": ("queued", "Dependency"),
        "script": ("queued", "Dependency"),
    }
    with started(command_line("logs", first, "--follow")) as following:
        sandbox.run("scontrol", "release", job := status(first).job_id)
        wait_until(lambda: status(first).step >= 1, pause=0.5)
        sandbox.run("scancel", "--batch", "--signal=USR1", job)
        wait_until(lambda: status(first).launches[0].ended, pause=0.5)
        (first / "slow").unlink()
        followed = following.communicate(timeout=600)[0]
    assert following.returncode == 0
    assert followed.index("Beginning attempt 2") < followed.index("Finished after 8 steps")
    sandbox.wait_until_empty()

    assert len(list(first.glob("logs/shards-*.log"))) > 1
    assert [status(run).state for run in (first, second, script)] == ["finished"] * 3, logs(second) + logs(script)
    assert status(second).launches[0].started >= status(first).launches[1].ended
    assert (tmp_path / "seen").read_text() == "True"
    scores = json.loads(shardwise(*evaluate, stderr=subprocess.DEVNULL))
    assert scores["tuned"]["loss"] < scores["base"]["loss"]
    shardwise("train", *later, f"run.dir={tmp_path / 'unchained'}")
    assert losses(second) == pytest.approx(losses(tmp_path / "unchained"), rel=1e-5)


def test_a_chain_ends_when_its_start_will_not_finish(sandbox, recipe, tmp_path):
    first, second, third, stopped = (tmp_path / name for name in ("first", "second", "third", "stopped"))
    shardwise("submit", recipe, f"run.dir={first}", "cluster.sbatch=--hold")
    for run, earlier in ((second, first), (third, second), (stopped, first)):
        shardwise("submit", recipe, f"run.dir={run}", f"model={earlier}", "--after", earlier)
    shardwise("stop", stopped)

    counting = tmp_path / "bin" / "squeue"
    counting.parent.mkdir()
    counting.write_text('#!/bin/sh\necho >>"$0.calls"\nPATH=${PATH#*:} exec squeue "$@"\n')
    counting.chmod(0o755)
    table = shardwise("list", tmp_path, env=os.environ | {"PATH": f"{counting.parent}:{os.environ['PATH']}"})
    assert "3 queued" in table
    assert counting.with_suffix(".calls").read_text() == "\n"

    sandbox.run("scancel", status(first).job_id)
    sandbox.wait_until_empty()
    assert [status(run).state for run in (second, third, stopped)] == ["failed", "failed", "stopped"]
    assert f"{first}, which this comes after, has stopped" in status(second).error
    assert f"{second}, which this comes after, has failed" in shardwise("logs", third, "--follow", expect=1)
