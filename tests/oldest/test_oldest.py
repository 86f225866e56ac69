"""Only for `make test-oldest`: the least torch that is allowed, with no DeepSpeed."""

import re
import time
from importlib.util import find_spec

import torch

from tests.processes import REPOSITORY
from tests.runs.project import Project, last_step, processes_of, ranks_of, status


def test_this_is_the_oldest_environment():
    least = re.search(r'"torch>=([\d.]+),', (REPOSITORY / "pyproject.toml").read_text())[1]
    assert torch.__version__.startswith(f"{least}.")
    assert not find_spec("deepspeed")


def test_a_run_trains_and_sigterm_to_its_launcher_waits_for_a_long_step(tmp_path):
    """torch's launcher would kill the rank after 30 s."""
    run = tmp_path / "run"
    with Project(tmp_path).training(run, "strategy=auto", cold=True) as command:
        (rank,) = ranks_of(run)
        rank.suspend()
        rank.parent().terminate()
        time.sleep(33)
        rank.resume()
        assert command.wait(120) == 0, command.stdout.read()
        assert not processes_of(run)
    found = status(run)
    assert (found["state"], found["checkpoint_step"]) == ("stopped", last_step(run))
    assert found["launches"][0]["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
