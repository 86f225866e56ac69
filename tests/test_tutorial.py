"""The tutorial and the guides that go on from it really run, in order, as read from their pages, on a tiny model."""

import json
import re
import shlex
from pathlib import Path

import pytest

from shardwise.commands.status import status
from tests import warm
from tests.launchers.sandbox import sandbox  # noqa: F401
from tests.manual import FOLLOWED, MODEL, File, halves, save_stand_in, steps
from tests.processes import command_line, run

TUTORIAL, OWN_LOSS, OWN_SCRIPT, SERVE = map(halves, FOLLOWED)


class Reader:
    def __init__(self, folder):
        self.folder, self.model = folder, folder / "tiny"
        save_stand_in(self.model)

    def follow(self, text):
        """Returns all that the commands printed."""
        printed = []
        for step in steps(text):
            if isinstance(step, File):
                step.save(self.folder)
            else:
                self._swap_in_the_tiny_model()
                printed.append(self._type(*shlex.split(step.line, comments=True)))
                # The figures are the real model's, but each line that is quoted must still be printed.
                assert _first_words(step.output) <= _first_words(printed[-1]), printed[-1]
        return "".join(printed)

    def _type(self, program, *words):
        if program == "cd":
            self.folder /= words[0]
            return ""
        if program == "python":
            command = [warm.python(), "-m", Path(words[0]).stem]
        else:
            command = command_line(*words) if program == "shardwise" else [program, *words]
        done = run(command, timeout=800, cwd=self.folder)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def _swap_in_the_tiny_model(self):
        for path in [*self.folder.glob("*.yaml"), *self.folder.glob("*.py")]:
            path.write_text(re.sub(f"smollm2_135m|{MODEL}", str(self.model), path.read_text()))

    def losses(self, name, key="loss"):
        lines = (self.folder / "runs" / name / "metrics.jsonl").read_text().splitlines()
        return [line[key] for line in map(json.loads, lines) if key in line]


def _first_words(output):
    return set(re.findall(r"^ *([A-Za-z][\w/-]*) ", output, re.MULTILINE))


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """One who has followed the tutorial on a laptop."""
    reader = Reader(tmp_path_factory.mktemp("tutorial"))
    reader.follow(TUTORIAL[0])
    return reader


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_the_tutorials_stages_learn(reader, stage):
    before, *_, after = reader.losses(stage, "eval_loss")
    assert after < before and status(reader.folder / "runs" / stage).state == "finished"


@pytest.mark.slow
def test_my_own_loss(reader):
    reader.follow(OWN_LOSS[0])
    assert f"{reader.losses('own')[0]:.4f}" in OWN_LOSS[0]


@pytest.mark.slow
def test_my_own_script(reader):
    reader.follow(OWN_SCRIPT[0])
    assert (reader.folder / "runs/classify/output/model.safetensors").exists()


@pytest.mark.slow
def test_serving(reader):
    assert "exact_match" in reader.follow(SERVE[0])
    assert (reader.folder / "router/model.safetensors").exists()


@pytest.mark.system
@pytest.mark.timeout(1800)
def test_the_cluster_learns_what_the_laptop_did(reader, warm_jobs):
    reader.follow(TUTORIAL[1])
    for stage in ("sft", "dpo"):
        assert reader.losses(f"cluster-{stage}") == pytest.approx(reader.losses(stage), abs=1e-4)
