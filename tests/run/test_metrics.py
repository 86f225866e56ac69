import json
import math
import tracemalloc
from datetime import timedelta

import pytest

from shardwise.run import metrics
from shardwise.run.metrics import append_metrics, last_evaluation, read_metrics, rewind_metrics, seconds_left
from tests.chat_project import step_line


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.jsonl"


def test_a_number_that_is_not_finite_is_null(path):
    path.write_text('{"step": 1, "loss": NaN}\n')  # as older runs have it
    append_metrics(path, {"step": 2, "loss": math.nan, "grad_norm": -math.inf, "lr": 0.5})
    append_metrics(path, {"step": 3, "skipped": True})
    expected = [{"step": 1, "loss": None}, {"step": 2, "loss": None, "grad_norm": None, "lr": 0.5}]
    assert json.loads(path.read_text().splitlines()[1]) == expected[1]
    assert read_metrics(path) == [*expected, {"step": 3, "skipped": True}]
    assert metrics.last_steps(path) == expected
    rewind_metrics(path, 2)
    assert [json.loads(text) for text in path.read_text().splitlines()] == expected


@pytest.mark.parametrize("block", [30, 31, 64, 4096])
def test_the_last_lines_are_found_wherever_a_block_ends(path, monkeypatch, block):
    monkeypatch.setattr(metrics, "_BLOCK_BYTES", block)
    assert last_evaluation(path) is None
    lines = [{"step": step, "eval_loss" if step in (1, 5) else "loss": step} for step in range(1, 30)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 30, "eval_loss": 1')
    assert last_evaluation(path) == {"step": 5, "eval_loss": 5}
    assert read_metrics(path, recent=True) == lines


def test_rewinding_and_the_last_evaluation_need_little_memory(path):
    path.write_text("".join(json.dumps(step_line(step)) + "\n" for step in range(1, 4001)))
    tracemalloc.start()
    rewind_metrics(path, 3990)
    evaluation = last_evaluation(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    assert evaluation is None and read_metrics(path, recent=True)[-1]["step"] == 3990


def test_the_time_left_can_always_be_printed():
    assert seconds_left([step_line(1, seconds=None), step_line(2, seconds=3)], 10) == 24
    assert timedelta(seconds=seconds_left([step_line(1)], 10**15)) > timedelta(days=10**8)
