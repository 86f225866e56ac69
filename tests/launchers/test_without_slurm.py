"""Several nodes with `run.sh` alone. Both are this machine."""

import os
import socket
import subprocess

import pytest

from shardwise.commands.status import status
from tests.processes import shardwise

pytestmark = pytest.mark.slow


@pytest.fixture
def command(recipe, tmp_path):
    shardwise("train", recipe, f"run.dir={tmp_path}", "cluster.nodes=2", "train.steps=3", "--dry-run")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    return lambda rank: ["bash", tmp_path / "launch" / "run.sh", rank, "127.0.0.1", port]


def test_two_nodes_train(command, tmp_path):
    with subprocess.Popen(command("1")) as second:
        subprocess.run(command("0"), check=True, timeout=600)
    assert second.returncode == 0
    assert (status(tmp_path).state, status(tmp_path).launches[0].layout["cluster.nodes"]) == ("finished", 2)


def test_an_absent_peer_ends_the_wait_and_is_named(command):
    env = os.environ | {"SHARDWISE_CONNECT_SECONDS": "2"}
    done = subprocess.run(command("0"), env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode != 0
    assert f"meets the others at 127.0.0.1:{command('0')[-1]}" in done.stdout
    assert "1/2 clients joined" in done.stderr
