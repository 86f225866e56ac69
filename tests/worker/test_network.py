"""Two hosts in network namespaces, set up as Debian and many clouds do it: a host's own name means loopback."""

import os

import pytest

from tests.processes import run
from tests.runs.project import assert_same_curve, status, steps_of

# Each host also has an interface that leads nowhere, which comes first and has the default route.
TWO_HOSTS = r"""
set -e
cd "$1"
touch second.net && unshare --net=second.net true
second() { nsenter --net=second.net "$@"; }
for on in env second; do
    $on ip -batch - <<<$'link set lo up\nlink add dead0 up type bridge\naddress add 192.0.2.1/24 dev dead0'
    $on ip route add default dev dead0
done
ip link add fabric0 up type veth peer name fabric1 netns ./second.net
ip address add 10.9.1.1/24 dev fabric0
second ip -batch - <<<$'link set fabric1 up\naddress add 10.9.1.2/24 dev fabric1'
printf '127.0.0.1 localhost\n127.0.1.1 first\n10.9.1.2 second\n' >first.hosts
printf '127.0.0.1 localhost\n127.0.1.1 second\n10.9.1.1 first\n' >second.hosts

node='hostname "$0" && mount --bind "$0.hosts" /etc/hosts && exec bash run/launch/run.sh "$1" first'
unshare --uts --mount bash -c "$node" first 0 &
second unshare --uts --mount bash -c "$node" second 1 &
if wait -n; then wait; else exit 1; fi # as srun ends the other nodes
"""


def on_two_hosts(project, folder, **env):
    project.train(folder / "run", "--dry-run", "cluster.nodes=2", "cluster.devices=1", "run.stop_after=2")
    apart = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    inherited = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    return run([*apart, "bash", "-c", TWO_HOSTS, "bash", folder], env=inherited | env)


@pytest.mark.system
def test_gloo_takes_the_interface_that_leads_to_the_other_nodes(project, tmp_path):
    result = on_two_hosts(project, tmp_path)
    assert result.returncode == 0, result.stdout
    assert "between the nodes use fabric0" in result.stdout
    assert status(tmp_path / "run")["state"] == "stopped"
    assert_same_curve(steps_of(tmp_path / "run"), project.unbroken(2))


@pytest.mark.system
def test_the_users_interface_wins_and_a_wrong_one_is_named(project, tmp_path):
    result = on_two_hosts(project, tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 1
    assert "cannot connect to the other ranks with gloo, using GLOO_SOCKET_IFNAME=lo" in result.stdout, result.stdout
    assert "Set cluster.env.GLOO_SOCKET_IFNAME" in result.stdout
    assert "(10.9.1." in result.stdout
