"""A user's folder with a tiny model, data and a recipe, and what the tests ask about its runs."""

import json
import shutil
from contextlib import contextmanager, suppress
from functools import cached_property

import psutil
import pytest

from shardwise.config import compose
from shardwise.run.metrics import read_metrics, step_lines
from tests.processes import command_line, shardwise, started, wait_until
from tests.tiny import save_model, save_rows, token_rows
from tests.warm import real_process

# Three steps an epoch, so a run is soon in a later, reshuffled one. It is too long ever to finish by accident.
RECIPE = """
model: ./model
data: {path: train.jsonl, eval_path: eval.jsonl}
train: {batch_size: 5, steps: 100000}
optim: {lr: 1e-4, warmup_steps: 3, weight_decay: 0.1}
hardware: cpu
strategy: ddp
compute: {micro_tokens: 40}
"""


class Project:
    def __init__(self, folder):
        self.folder, self.recipe = folder, folder / "recipe.yaml"
        save_model(folder / "model", tie_word_embeddings=True)
        save_rows(folder / "train.jsonl", token_rows(13))
        save_rows(folder / "eval.jsonl", token_rows(7, seed=1))
        self.recipe.write_text(RECIPE)

    def train(self, run, *settings, **options):
        return shardwise("train", self.recipe, f"run.dir={run}", *settings, **options)

    def config(self, run, *settings):
        return compose(str(self.recipe), [f"run.dir={run}", *settings])

    @contextmanager
    def training(self, run, *settings, cold=False):
        """Yields the command's process once it has made two more steps."""
        before = last_step(run)
        with started(command_line("train", self.recipe, f"run.dir={run}", *settings, cold=cold)) as command:
            try:
                wait_until(lambda: last_step(run) >= before + 2 or command.poll() is not None)
                assert command.poll() is None, command.stdout.read()
                yield command
            finally:
                for process in processes_of(run):
                    with suppress(psutil.Error):
                        process.kill()

    @cached_property
    def stopped_run(self):
        self.train(self.folder / "stopped", "checkpoint.every_steps=2", "run.stop_after=4")
        return self.folder / "stopped"

    def unbroken(self, steps):
        """That many steps of a run that nothing has disturbed, however far a disturbed one got."""
        if len(steps_of(self.folder / "unbroken")) < steps:
            self.train(self.folder / "unbroken", f"run.stop_after={2 * steps + 50}", "--fresh")
        return steps_of(self.folder / "unbroken")[:steps]

    def continue_and_compare(self, run, *settings):
        """Two steps past the furthest that the run has been."""
        until, saved = last_step(run) + 2, status(run)["checkpoint_step"]
        output = self.train(run, f"run.stop_after={until}", *settings)
        assert_same_curve(steps_of(run), self.unbroken(until))
        return output, saved


def steps_of(run):
    return step_lines(read_metrics(run / "metrics.jsonl"))


def eval_lines(lines):
    return [line for line in lines if "eval_loss" in line]


def last_step(run):
    return max((line["step"] for line in read_metrics(run / "metrics.jsonl", recent=True)), default=0)


def status(run):
    return json.loads(shardwise("status", run, "--json"))


def processes_of(run):
    """The launcher and the ranks of a run that a test started."""
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if (p.info["cmdline"] or [])[-2:] == ["shardwise.worker", str(run)]]


def ranks_of(run):
    ranks = [process for process in processes_of(run) if "RANK" in process.environ()]
    return list(map(real_process, sorted(ranks, key=lambda process: int(process.environ()["RANK"]))))


def assert_same_curve(got, expected):
    for key in ("step", "lr", "tokens", "label_tokens"):
        assert [line[key] for line in got] == [line[key] for line in expected]
    assert [line["loss"] for line in got] == pytest.approx([line["loss"] for line in expected], abs=1e-5)
    assert [line["grad_norm"] for line in got] == pytest.approx([line["grad_norm"] for line in expected], rel=1e-4)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def stopped_run(project, tmp_path):
    """A long run that has stopped after step 4, with checkpoints of steps 2 and 4."""
    return shutil.copytree(project.stopped_run, tmp_path / "run")
