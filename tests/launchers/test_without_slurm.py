"""Several nodes with `run.sh` alone. Both are this machine."""

import os
import re
import socket
import subprocess

import psutil
import pytest

from shardwise.commands.status import status
from tests.processes import run, shardwise, started, wait_until
from tests.runs.project import last_step

pytestmark = pytest.mark.slow


@pytest.fixture
def command(recipe, tmp_path):
    shardwise("train", recipe, f"run.dir={tmp_path}", "cluster.nodes=2", "train.steps=3", "--dry-run")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    return lambda rank: ["bash", tmp_path / "launch" / "run.sh", rank, "127.0.0.1", port]


def test_two_nodes_train_and_a_failed_start_leaves_the_run_finished(command, tmp_path):
    with subprocess.Popen(command("1")) as second:
        subprocess.run(command("0"), check=True, timeout=600)
    assert second.returncode == 0
    assert (status(tmp_path).state, status(tmp_path).launches[0].layout["cluster.nodes"]) == ("finished", 2)

    env = os.environ | {"SHARDWISE_CONNECT_SECONDS": "2"}
    assert run(command("0"), env=env).returncode != 0
    assert status(tmp_path).state == "finished"


def test_the_second_node_ends_a_hang_when_the_first_is_frozen(recipe, command, tmp_path):
    settings = ["cluster.nodes=2", "train.steps=100000", "monitor.hang_minutes=0.05"]
    shardwise("train", recipe, f"run.dir={tmp_path}", *settings, "--dry-run", cold=True)  # a real process tree
    with started(command("1")) as second, started(command("0"), stdout=subprocess.DEVNULL) as first:
        wait_until(lambda: last_step(tmp_path) >= 2)
        for process in (node := psutil.Process(first.pid), *node.children(recursive=True)):
            process.suspend()
        output, _ = second.communicate(timeout=120)
    assert second.returncode != 0
    assert re.search(r"The job hung .* Rank 0 on \S+ is behind: no answer", output)


def test_an_absent_peer_ends_the_wait_and_is_named(command):
    env = os.environ | {"SHARDWISE_CONNECT_SECONDS": "2"}
    done = subprocess.run(command("0"), env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode != 0
    assert f"meets the others at 127.0.0.1:{command('0')[-1]}" in done.stdout
    assert "1/2 clients joined" in done.stderr
