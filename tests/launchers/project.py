"""A tiny recipe, and the `shardwise` command."""

import json
from pathlib import Path

import pytest

from shardwise.run.metrics import read_metrics, step_lines
from tests.tiny import save_model, save_rows, token_rows
from tests.warm import cache_that_knows_models

STEPS = 60


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Its folder is the working one. Workers get one thread each, since they outnumber the cores."""
    folder = tmp_path_factory.mktemp("recipe")
    save_model(folder / "model")
    save_rows(folder / "rows.jsonl", token_rows(40))
    settings = {"model": "./model", "data.path": "rows.jsonl", "data.max_length": 64, "train.steps": STEPS}
    (folder / "tiny.yaml").write_text(json.dumps(settings | {"optim.lr": 1e-3, "hardware": "cpu"}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWISE_CACHE", cache_that_knows_models(folder / "cache"))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.chdir(folder)
        yield str(folder / "tiny.yaml")


@pytest.fixture
def warm_jobs(sandbox, monkeypatch):
    """For a test in which SLURM signals no step. Not only the ranks are forked, but all that `shardwise` starts."""
    monkeypatch.delenv("PYTHON_EXEC")


@pytest.fixture
def no_slurm(monkeypatch, tmp_path):
    """A machine without SLURM's commands."""
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))


def losses(run):
    lines = step_lines(read_metrics(Path(run) / "metrics.jsonl"))
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line["loss"] for line in lines]


def logs(run):
    return "".join(path.read_text() for path in sorted((Path(run) / "logs").glob("*.log")))
