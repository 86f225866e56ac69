import json
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from packaging.requirements import Requirement

import shardwise as package
from shardwise.config import compose
from shardwise.doctor import devices, measurements, services, software, storage
from shardwise.doctor.measurements import Collective, Measured
from tests.launchers.sandbox import running_sandbox
from tests.processes import WITH_FAULTS, shardwise


@pytest.fixture(scope="module")
def sandbox():
    with running_sandbox(nodes=3) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub_at(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return lambda port: monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")


def findings(*arguments, **options):
    output = shardwise("doctor", "--json", *arguments, **options)
    return json.loads(output[output.index("[\n") :])


def test_absent_optional_parts_fail_only_for_settings_that_need_them(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    statuses = {finding["topic"]: finding["status"] for finding in findings(cold=True)}
    assert [statuses[topic] for topic in ("compiler", "libaio", "Hub", "SLURM")] == ["absent"] * 4
    assert {"torch", "GPU", "bf16", "fast attention", "ninja", "build locks", "shared memory", "runs"} < set(statuses)

    nvme = compose(None, ["strategy=zero3", "offload=nvme", f"offload.path={tmp_path}"])
    assert [finding.topic for finding in software.build_tools(nvme) if finding.status == "failed"] == [
        "compiler",
        "libaio",
    ]
    assert "Run this on a login node" in shardwise("doctor", "cluster=slurm", expect=1)


@pytest.mark.parametrize(
    ("installed", "status"), [("2.13.0+cu130", "ok"), ("2.14.1", "warning"), ("2.9.0", "failed"), (None, "failed")]
)
def test_versions_are_held_to_the_range_and_the_tested_set(installed, status):
    finding = software.judge_version(Requirement("torch>=2.13,<2.15"), installed, "2.13.0")
    assert (finding.status, finding.fix) == (status, "" if status == "ok" else "pip install torch==2.13.0")


@pytest.mark.slow
def test_a_gpu_that_cannot_run_a_kernel_is_a_failure(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (finding,) = devices._tried_on_a_gpu()
    assert finding.status == "failed" and "CUDA" in finding.detail


def test_only_an_old_build_lock_is_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "async_io").mkdir()
    (lock := tmp_path / "async_io" / "lock").touch()
    assert storage.build_locks().status == "ok"
    os.utime(lock, (time.time() - 7200,) * 2)
    assert storage.build_locks().fix == f"rm {lock}"


def test_a_cache_on_a_network_file_system(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4")]
    monkeypatch.setattr(storage.psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "not yet made"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "/")
    assert storage.compile_caches().fix == "export TRITON_CACHE_DIR=/tmp/$USER/triton"


def test_little_room_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(storage.shutil, "disk_usage", lambda path: SimpleNamespace(free=64 * 2**20))
    assert "--shm-size" in storage.shared_memory(tmp_path).fix
    assert next(storage.disks(compose())).status == "warning"


@pytest.mark.parametrize(("code", "status"), [(200, "ok"), (503, "warning")])
def test_a_hub_that_answers(hub_at, code, status):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        hub_at(server.server_port)
        assert services.hub().status == status


def test_a_silent_hub_is_given_up(hub_at, monkeypatch):
    monkeypatch.setattr(services, "HUB_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as server:
        hub_at(server.getsockname()[1])
        finding = services.hub()
    assert finding.status == "warning" and "cannot be reached" in finding.detail


def measured(node, gb_s=20.0, **changes):
    collectives = {name: Collective(latency_us=20, gb_s=gb_s) for name in ("all-reduce", "all-gather")}
    values = {"matmul_tflops": 700, "memory_gib": 79, "within": collectives, "between": collectives}
    return Measured(host=f"n{node}", node=node, **values | changes)


def test_a_slow_link_is_blamed_on_its_node_and_not_on_the_neighbours():
    links = [[5, 20], [5, 5], [20, 5], [20, 19]]
    found = list(measurements.slow_nodes([measured(node, neighbours_gb_s=rates) for node, rates in enumerate(links)]))
    assert [finding.detail.split(":")[0] for finding in found] == ["n1"]


def test_the_plan_follows_the_measured_sheet(tmp_path):
    layout = ["model=llama3_8b", "cluster.nodes=2", "cluster.devices=8", "strategy=zero3"]
    config = compose(None, [*layout, "hardware=h100_80gb", "compute.precision=bf16"])

    def speed(**rates):
        (tmp_path / "sheet.yaml").write_text(measurements.hardware_sheet(config, [measured(0, **rates)]))
        best = package.plan(None, [*layout, "hardware=sheet.yaml"]).candidates[0]
        return best.prediction["tokens_per_s_per_device"]

    assert speed(gb_s=1) < 0.5 * speed(gb_s=300)
    assert speed(gb_s=300, matmul_tflops=70) < 0.5 * speed(gb_s=300)


@pytest.mark.slow
def test_measuring_this_machine(tmp_path, warm_launches):
    """In process, so that no cluster is asked."""
    from shardwise.doctor.measure import measure_nodes

    found = list(measure_nodes(compose(None, ["hardware=cpu", "cluster.devices=2"]), True, tmp_path / "here.yaml"))
    assert [finding.topic for finding in found if "within a node" in finding.detail] == [
        "all-reduce",
        "all-gather",
        "reduce-scatter",
    ]
    assert compose(None, ["hardware=here.yaml"]).hardware.link_gb_s > 0


@pytest.mark.system
def test_the_job_measures_the_nodes_and_names_the_slow_one(sandbox, warm_jobs):
    hobbled = (
        WITH_FAULTS,
        "cluster.env.SLOW_MATMUL=1",
        "cluster.env.SHARDWISE_ONEDNN=0",
    )  # the fault is in torch's linear
    found = findings("cluster=slurm", "cluster.nodes=3", "hardware=cpu", *hobbled, "--output", "site.yaml")
    said = [f"{finding['topic']} {finding['detail']}" for finding in found]
    assert "ranks all 3 connect, on node1, node2, node3" in said
    assert sum("between nodes: latency" in line for line in said) == 3
    assert any(line.startswith("slow node node2: its matrix product") for line in said), said
    assert any(line.startswith("shared memory every node") for line in said)
    hardware = package.plan(None, ["hardware=site.yaml", "model=smollm2_135m"]).candidates[0].config.hardware
    assert hardware.matmul_tflops > 0 and hardware.network_gb_s > 0


@pytest.mark.system
def test_nodes_that_cannot_meet_are_a_failure_with_its_cause(sandbox):
    settings = ("cluster=slurm", "cluster.nodes=2", "hardware=cpu", "cluster.env.GLOO_SOCKET_IFNAME=ib7")
    output = shardwise("doctor", *settings, expect=1)
    assert "ranks 0, 1 never started" in output and "ib7 names no network interface" in output
    assert "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME" in output
