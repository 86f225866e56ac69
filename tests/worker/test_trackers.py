"""What a tracker is told, on MLflow's local files."""

import math
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from shardwise.run.metrics import append_metrics
from shardwise.worker import trackers
from shardwise.worker.trackers import follower
from shardwise.worker.trackers.bookmark import Bookmark, bookmark_file, server_of
from tests.chat_project import step_line, written_run
from tests.tiny import editing_state

LINES = [step_line(1, loss=0.5), step_line(2, loss=None), {"step": 3, "skipped": True}, {"step": 3, "eval_loss": 0.25}]


@pytest.fixture
def run(tmp_path):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    local = {"MLFLOW_TRACKING_URI": (tmp_path / "first").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    with mock.patch.dict(os.environ, own | local | follower._NO_TELEMETRY, clear=True):
        yield written_run(tmp_path / "run", LINES, total_steps=3)


def tracked(run):
    return run.config().replace({"monitor.trackers": ["mlflow"]})


def follow(run, last_word):
    from accelerate import PartialState

    PartialState(cpu=True)
    ending = follower.Ending()
    ending.begin(last_word)
    try:
        follower.follow("mlflow", run, run.config(), ending)
    finally:
        PartialState._reset_state()


def stored(run):
    """The status, and the steps of each curve."""
    from mlflow import MlflowClient

    client, run_id = MlflowClient(), Bookmark.read(bookmark_file(run, "mlflow")).id
    curves = {name: client.get_metric_history(run_id, name) for name in ("loss", "skipped", "eval_loss")}
    assert curves["loss"][0].value == 0.5 and math.isnan(curves["loss"][1].value)
    return client.get_run(run_id).info.status, [[point.step for point in curve] for curve in curves.values()]


@pytest.mark.slow
def test_each_launch_tells_how_it_ended_and_a_new_store_gets_a_new_run(run, tmp_path):
    for last_word, status in [("failed", "FAILED"), ("stopped", "KILLED"), ("", "FAILED"), ("finished", "FINISHED")]:
        follow(run, last_word)
        assert stored(run) == (status, [[1, 2], [3], [3]])
    os.environ["MLFLOW_TRACKING_URI"] = (tmp_path / "second").as_uri()
    follow(run, "finished")
    assert stored(run) == ("FINISHED", [[1, 2], [3], [3]])


@pytest.mark.slow
def test_a_finished_run_sends_what_was_missed(run):
    follow(run, "failed")
    append_metrics(run.metrics_file, step_line(4))
    trackers.send_missing_steps(run, tracked(run))
    assert stored(run) == ("FINISHED", [[1, 2, 4], [3], [3]])


@pytest.fixture
def last_words(monkeypatch):
    said = []
    monkeypatch.setattr(trackers, "_start", lambda *_, **__: SimpleNamespace(returncode=0))
    monkeypatch.setattr(trackers, "_end", lambda process, word, seconds: said.append(word) or b"")
    return said


@pytest.mark.parametrize(
    ("changes", "is_sent"),
    [
        ({}, False),
        ({"outcome": None, "server": None}, False),
        ({"sent": (3, False)}, True),
        ({"outcome": "running"}, True),
        ({"server": "another"}, True),
    ],
)
def test_only_a_tracker_that_lacks_something_is_started(run, last_words, changes, is_sent):
    path = bookmark_file(run, "mlflow")
    path.parent.mkdir()
    whole = {"sent": (3, True), "outcome": "finished", "server": server_of("mlflow", os.environ)}
    Bookmark(**whole | changes).write(path)
    os.utime(run.path, (0, 0))
    trackers.send_missing_steps(run, tracked(run))
    assert last_words == [follower.CATCH_UP] * is_sent
    assert (run.path.stat().st_mtime > 0) == is_sent


def test_the_end_of_a_launch_gives_the_last_word(run, last_words):
    job = SimpleNamespace(ranks=SimpleNamespace(is_main=True), config=tracked(run), folder=run)
    with trackers.trackers_following(job):
        pass
    with trackers.trackers_following(job), editing_state(run) as state:
        state.total_steps = 4
    with pytest.raises(MemoryError), trackers.trackers_following(job):
        raise MemoryError
    assert last_words == ["finished", "stopped", "failed"]
