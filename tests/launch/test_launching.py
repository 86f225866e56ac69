"""Real launches on this machine."""

import json
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file

from shardwise.commands.status import status
from shardwise.run.lock import RunLock, start_time
from tests.launch.helpers import TRAINS, WAITS, ZERO3, assert_engine, starts
from tests.processes import command_line, run, shardwise, started, wait_until

ARGUMENTS = ["a b", "", 'it\'s "x"', "$HOME $$ ${local_rank}", "a=b", "--", "--dry-run", "-m", "--m", "-h", "é\n"]
TWO = ("hardware=cpu", "cluster.devices=2", "run.dir=run")


@contextmanager
def waiting(act, *settings):
    with started(command_line("launch", WAITS, *TWO, f"cluster.env.ACT={act}", *settings)) as command:
        wait_until(lambda: starts("run", 0) and starts("run", 1), 120)
        yield command


def test_the_script_gets_its_folder_and_arguments_and_runs_again_only_when_something_has_changed(folder, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    command = ["launch", WAITS, *TWO, "--", *ARGUMENTS]
    assert "rank 1 has started" in shardwise(*command)
    (seen,) = starts("run", 1)
    assert (seen["argv"], seen["cwd"], seen["name"]) == ([str(folder / WAITS), *ARGUMENTS], str(folder), "__main__")
    assert seen["path"][0] == str(folder / "code")
    assert {name: value for name, value in seen["env"].items() if value} == {"WORLD_SIZE": "2", "PWD": str(folder)}
    shown = json.loads(shardwise("status", "run", "--json"))
    assert (shown["state"], shown["user_script"]["arguments"]) == ("finished", ARGUMENTS)
    assert "rank 0 has started" in Path(shown["log"]).read_text()

    assert "Nothing to do" in shardwise(*command)
    Path(WAITS).write_text(Path(WAITS).read_text() + "# changed\n")
    printed = shardwise("launch", "--dry-run", *command[1:]).splitlines()
    assert (status("run").state, len(starts("run"))) == ("finished", 1)
    assert (
        run(["bash", "-c", "\n".join(printed[printed.index("Nothing was started. This starts it:") + 1 :])]).returncode
        == 0
    )
    assert [launch.reason for launch in status("run").launches] == ["finished"] * 2
    assert [seen["argv"][1:] for seen in starts("run")] == [ARGUMENTS] * 2

    shardwise("launch", "--fresh", *command[1:])
    assert [len(starts(each)) for each in sorted(folder.glob("run*"))] == [1, 2]


def test_an_error_ends_the_other_ranks_and_is_named():
    printed = shardwise("launch", WAITS, *TWO, "cluster.env.ACT=raise", expect=1)
    assert "Error: ValueError on rank 1: CUDA out of memory, as a test" in printed
    assert (status("run").state, len(starts("run", 1))) == ("failed", 1)


def test_stop_lets_the_script_save():
    with waiting("save") as command:
        assert "is in use" in shardwise("launch", WAITS, *TWO, expect=2)
        assert status("run").state == "running"
        assert "The script was stopped" in shardwise("stop", "run")
        assert command.wait(60) == 0
    assert (status("run").state, status("run").launches[0].reason) == ("stopped", "request")
    assert len(list(Path("run").glob("saved-*"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("act", "number", "reason"),
    [("die", signal.SIGINT, "signal"), ("ignore", signal.SIGTERM, "signal"), ("die", signal.SIGKILL, "orphaned")],
)
def test_the_script_ends_with_the_command(act, number, reason):
    with waiting(act, "cluster.warn_seconds=1") as command:
        command.send_signal(number)
        assert command.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not RunLock(Path("run").absolute()).holder(), 60)
    assert (status("run").state, status("run").launches[0].reason) == ("stopped", reason)
    wait_until(lambda: not any(start_time(starts("run", rank)[0]["pid"]) for rank in range(2)), 10)


def test_a_sweep_runs_each_strategy_once_and_skips_what_cannot_run():
    command = ["launch", WAITS, "-m", "hardware=cpu", "run.dir=sweep"]
    shardwise(*command, "strategy=ddp,fsdp_full_shard", "--", "a,b")
    printed = shardwise(*command, "strategy=ddp,zero2", "--", "a,b")
    assert "1 to run, 1 finished" in printed
    trials = json.loads(shardwise("status", "sweep", "--json"))["trials"]
    states = {trial["overrides"]["strategy"]: trial["state"] for trial in trials}
    assert states == {"ddp": "finished", "zero2": "finished", "fsdp_full_shard": "skipped"}
    assert [[seen["argv"][1:] for seen in starts(trial["dir"])] for trial in trials] == [[["a,b"]], [["a,b"]], []]
    assert "strategy=zero2 did nothing" in Path(trials[1]["log"]).read_text()
    assert "your own script" in shardwise("report", "sweep", expect=2)


@pytest.mark.slow
def test_ddp():
    shardwise("launch", TRAINS, *TWO)
    assert_engine("loop", "DistributedDataParallel")
    assert_engine("trainer", "DistributedDataParallel")


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "settings"), [(2, ("strategy=zero2", "offload=cpu_optimizer")), (3, ZERO3)])
def test_zero(stage, settings):
    shardwise("launch", TRAINS, *TWO, *settings, "strategy.deepspeed.reduce_bucket_size=4096")
    asked = {"stage": stage, "is_partitioned": stage == 3, "bucket": 4096, "offloads": stage == 2}
    assert_engine("loop", "DeepSpeedEngine", batch=8, **asked)
    assert_engine("trainer", "DeepSpeedEngine", batch=6, clipping=0.5, **asked)
    assert load_file("out/model.safetensors")["lm_head.weight"].shape == (32, 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("import trains; trains.trainer(use_cpu=False)", "counted 1 of the script's 2 processes. .* use_cpu=True"),
        ("import accelerate; accelerate.Accelerator(cpu=True)", "did not get strategy=zero2"),
    ],
)
def test_a_script_that_accelerate_cannot_give_the_engine_fails_with_the_reason(call, message):
    Path("code/own.py").write_text(call)
    assert re.search(message, shardwise("launch", "code/own.py", *TWO, "strategy=zero2", expect=1))
