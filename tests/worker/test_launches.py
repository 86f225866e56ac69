"""Real launches. One run is suspended, stalls, and continues on another layout, with every tracker following it."""

import gzip
import json
import os
import re
import signal
import socket

import psutil
import pytest

from shardwise.commands.chat import Chat
from shardwise.report.profile import read_profiles
from shardwise.run.folder import RunFolder
from shardwise.run.metrics import read_metrics, step_lines
from tests.chat_project import ANSWERS
from tests.processes import SHARDWISE, WITH_FAULTS, shardwise, started, wait_until
from tests.runs.project import eval_lines

pytestmark = pytest.mark.slow

QUICK_TO_GIVE_UP = "monitor.hang_minutes=0.05"
TRACKERS = "monitor.trackers=tensorboard,wandb,mlflow"


@pytest.fixture(scope="module")
def listener():
    """Stands where W&B's servers and its probe for a cloud would be."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


@pytest.fixture(scope="module")
def env(chat_recipe, listener):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    wandb = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(chat_recipe.parent / "wandb"))
    urls = ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL")
    wandb |= dict.fromkeys(urls, f"http://127.0.0.1:{listener.getsockname()[1]}")
    return own | wandb | {"SHARDWISE_CACHE": str(chat_recipe.parent / "cache"), "WANDB_MODE": "offline"}


def logs(run):
    return "".join(path.read_text() for path in sorted(run.logs.glob("*.log")))


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.fixture(scope="module")
def hung(chat_recipe, env):
    """Rank 0, which would keep the record, is suspended some steps after a checkpoint."""
    run = RunFolder(chat_recipe.parent / "run")
    stalls = "cluster.env.STALLS=0:step:1:4 1:evaluation:4:4 0:save:10:4 0:step:14:1"
    layout = ["strategy=ddp", "cluster.devices=2", "cluster.env.SLOW_RANK=1", "monitor.profile=6-7"]
    often = ["checkpoint.every_steps=10", "eval.every_steps=4", "train.steps=1000", "monitor.trackers=tensorboard"]
    command = [
        SHARDWISE,
        "train",
        chat_recipe,
        f"run.dir={run.path}",
        WITH_FAULTS,
        stalls,
        QUICK_TO_GIVE_UP,
        *layout,
        *often,
    ]
    with started(command, env=env) as process:
        wait_until(lambda: process.poll() is not None or len(step_lines(read_metrics(run.metrics_file))) >= 13)
        assert process.poll() is None, process.stdout.read()
        everyone = psutil.Process(process.pid).children(recursive=True)
        next(each for each in everyone if each.environ().get("RANK") == "0").send_signal(signal.SIGSTOP)
        output, _ = process.communicate(timeout=120)
    wait_until(lambda: all(map(has_ended, everyone)), timeout=15)
    return {
        "run": run,
        "code": process.returncode,
        "output": output,
        "state": run.state(),
        "log": logs(run),
        "steps": step_lines(read_metrics(run.metrics_file)),
        "report": (run.path / "report.html").read_text(),
    }


@pytest.fixture(scope="module")
def continued(hung, chat_recipe, env):
    """Two more trackers are turned on, and must catch up."""
    run = hung["run"]
    again = ["train", chat_recipe, f"run.dir={run.path}", "train.steps=1000", "eval.every_steps=4", TRACKERS]
    shardwise(*again, "strategy=fsdp_full_shard", "cluster.devices=1", "run.stop_after=30", env=env)
    shardwise(*again, "strategy=ddp", "cluster.devices=1", "run.stop_after=60", env=env)
    return run


def test_a_suspended_rank_is_named_and_the_job_ends(hung):
    assert hung["code"] == 1
    assert re.search(r"The job hung .* Rank 0 on \S+ is behind: no answer", hung["output"])
    assert (hung["state"].state, hung["state"].launches[-1].reason) == ("failed", "hang")
    assert re.search(r"Stack of rank 1:\n.*loop\.py", hung["log"], re.DOTALL)
    assert re.search(r"Stack of rank 0, which did not answer:\n.*loop\.py", hung["log"], re.DOTALL)
    assert "is behind" in hung["report"]


def test_a_slow_first_step_evaluation_and_save_are_booked_and_are_no_hang(hung):
    steps = hung["steps"]
    assert len(steps) >= 13
    assert steps[4]["eval_seconds"] > 3.5
    assert steps[10]["save_seconds"] > 3.5


def test_the_slowest_rank_is_found_although_ddp_waits_inside_the_backward_pass(hung):
    steps = hung["steps"][1:]
    assert sum(line["slowest_rank"] == 1 for line in steps) > 0.7 * len(steps)
    assert all(0 <= line["wait_seconds"] < line["seconds"] for line in steps)


def test_every_rank_leaves_a_trace_of_the_window(hung):
    profiles = read_profiles(hung["run"])
    assert [(profile.rank, profile.steps) for profile in profiles] == [(0, (6, 7)), (1, (6, 7))]
    for profile in profiles:
        trace = json.loads(
            gzip.decompress((hung["run"].path / f"profile/rank-{profile.rank}.trace.json.gz").read_bytes())
        )
        names = {event["name"] for event in trace["traceEvents"]}
        assert {name for name in names if name.startswith("shardwise ")} == {"shardwise step 6", "shardwise step 7"}
        assert 0 < profile.collective_seconds < profile.seconds
    assert profiles[0].operators[0].name in hung["report"]


def test_a_living_rank_that_lags_is_named_and_a_broken_tracker_stops_nothing(chat_recipe, env, tmp_path):
    broken = ["monitor.trackers=mlflow", "cluster.env.MLFLOW_TRACKING_URI=nonsense://x"]
    stalls = "cluster.env.STALLS=1:step:1:8 1:step:5:1000"
    layout = ["strategy=fsdp_full_shard", "cluster.devices=2", f"run.dir={tmp_path / 'run'}"]
    output = shardwise("train", chat_recipe, WITH_FAULTS, stalls, QUICK_TO_GIVE_UP, *layout, *broken, env=env, expect=1)
    assert re.search(r"hung in step 5.* Rank 1 on \S+ is behind: alive", output)
    assert re.search(r"Stack of rank 1:\n.*stall_here", logs(RunFolder(tmp_path / "run")), re.DOTALL)
    assert "The mlflow tracker failed, and training goes on" in output


def curve(run, field):
    lines = read_metrics(run.metrics_file)
    lines = step_lines(lines) if field == "loss" else eval_lines(lines)
    assert lines[-1]["step"] == 60
    return [(line["step"], pytest.approx(line[field], rel=1e-3)) for line in lines]


def test_tensorboard_has_one_curve(continued):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(continued.path / "trackers/tensorboard")).Reload()
    for field in ("loss", "eval_loss"):
        assert [(event.step, event.value) for event in events.Scalars(field)] == curve(continued, field)


def test_mlflow_has_one_curve(continued):
    (run,) = (continued.path / "trackers/mlruns").glob("*/*/metrics")
    for field in ("loss", "eval_loss"):
        rows = [line.split() for line in (run / field).read_text().splitlines()]
        assert [(int(row[2]), float(row[1])) for row in rows] == curve(continued, field)
    assert "status: 5" in (run.parent / "meta.yaml").read_text().splitlines()  # KILLED, since the run was stopped


def test_wandb_has_one_curve(continued):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted((continued.path / "trackers/wandb").glob("offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name  # the name holds the run's id
    records = [Record.FromString(data) for file in files for data in _leveldb_records(file.read_bytes())]
    history = [record.history.item for record in records if record.HasField("history")]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in history]
    for field in ("loss", "eval_loss"):
        assert [(row["_step"], row[field]) for row in rows if field in row] == curve(continued, field)
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [255, 255]
    assert not any(record.HasField("stats") or record.HasField("output_raw") for record in records)


def test_offline_wandb_calls_nobody(continued, listener):
    with pytest.raises(BlockingIOError):
        listener.accept()


def _leveldb_records(data):
    """Blocks of 32 KiB. Each piece has a checksum, a length and a type; types 1 and 4 end a record."""
    position, record = 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) < 7:
            position += left
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield record
            record = b""


def test_the_report_marks_the_new_layouts(continued):
    page = (continued.path / "report.html").read_text()
    assert "now fsdp_full_shard on 1 device" in page
    assert "60 of 1,000" in page
    assert "The slowest rank, from step 1" in page


def test_chat_answers_from_the_checkpoint_with_the_template_of_training(continued, env):
    typed = "\n/new\n".join(ANSWERS)
    with started([SHARDWISE, "chat", continued.path], env=env, stdin=-1, stderr=-1) as process:
        output, errors = process.communicate(typed, timeout=120)
    assert output.splitlines() == list(ANSWERS.values()), errors

    conversation = Chat(continued.path)
    assert conversation.say("Hello") == ANSWERS["Hello"]
    assert [message["role"] for message in conversation.messages] == ["system", "user", "assistant"]
    assert Chat(continued.path, base=True).say("Hello", max_tokens=20) != ANSWERS["Hello"]
