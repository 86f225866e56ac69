import itertools
import time

import pytest
import torch

from shardwise.commands.chat import Chat
from shardwise.config import compose
from shardwise.config.schema import run
from shardwise.errors import UserError
from shardwise.model import matmul
from shardwise.model.matmul import measured_peak
from shardwise.worker.observers.measuring import mean_wait
from shardwise.worker.observers.profiling import covered
from tests.chat_project import written_run


def test_monitoring_is_off_by_default_and_is_not_learned():
    plain, watched = compose(), compose(None, ["monitor.trackers=wandb,mlflow", "monitor.profile=10-12"])
    assert not plain.monitor.trackers and not plain.monitor.profiled_steps
    assert list(watched.monitor.profiled_steps) == [10, 11, 12]
    assert watched.run.dir == plain.run.dir


@pytest.mark.parametrize(
    ("setting", "said"),
    [("trackers=wanb", "Did you mean wandb"), ("profile=5-2", "like 10-12"), ("profile=0", "count from 1")],
)
def test_a_wrong_value_names_its_fix(setting, said):
    with pytest.raises(UserError, match=said):
        compose(None, [f"monitor.{setting}"])


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setattr(run, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"^[^\n]*pip install 'shardwise\[wandb\]'$"):
        compose(None, ["monitor.trackers=wandb"]).monitor.check_installed()


def test_chat_says_why_it_cannot(tmp_path):
    folder = written_run(tmp_path / "run", [])
    with pytest.raises(UserError, match="has no tokenizer"):
        Chat(folder.path)
    folder.skeleton.mkdir()
    (folder.skeleton / "tokenizer.json").touch()
    with pytest.raises(UserError, match="has no checkpoint yet"):
        Chat(folder.path)


def test_a_wait_is_counted_once_wherever_it_happens():
    assert mean_wait(readies=[1, 3], waits=[0, 0]) == mean_wait(readies=[1, 3], waits=[2, 0]) == 1


def test_overlapping_collectives_count_once_and_only_inside_steps():
    assert covered([(0, 10), (20, 30)], [(2, 6), (3, 4), (5, 8), (9, 22)]) == 6 + 1 + 2


def test_a_cpus_peak_is_one_threads_rate_on_its_own_clock_times_the_threads(monkeypatch):
    threads, seen = torch.get_num_threads(), set()
    monkeypatch.setattr(time, "thread_time", itertools.count(step=0.25).__next__)
    monkeypatch.setattr(matmul, "_onednn_is_faster", lambda: False)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda matrix, _: seen.add(torch.get_num_threads()) or matrix)
    assert measured_peak(torch.device("cpu"), torch.float32) == threads * 2 * 768**3 / 0.25
    assert (seen, torch.get_num_threads()) == ({1}, threads)
