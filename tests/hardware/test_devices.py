"""Asking torch about the GPUs, and keeping its answer."""

import inspect
import os
import sys
import time

import pytest

from shardwise.commands.plan import plan
from shardwise.hardware import installed, machine, survey
from tests.hardware.computer import A100, DISPLAY, NVIDIA, gpu
from tests.processes import run


def names():
    return [each.name for each in machine.gpus()]


def test_a_second_command_does_not_ask_again(computer):
    computer.has(A100, A100)
    first = machine.gpus()
    computer.new_process()
    assert machine.gpus() == first == [survey.Gpu(A100["name"], pytest.approx(79.15), True, "sm_80")] * 2
    assert computer.times_asked == 1


@pytest.mark.parametrize(
    "change",
    [
        "host",
        "torch",
        "a day",
        "CUDA_VISIBLE_DEVICES",
        "CUDA_DEVICE_ORDER",
        "ROCR_VISIBLE_DEVICES",
        "LD_LIBRARY_PATH",
        "SLURM_JOB_ID",
        "proc/sys/kernel/random/boot_id",
        "proc/driver/nvidia/version",
        "proc/driver/nvidia/capabilities/gpu0/mig/gi3/ci0/access",
        "proc/self/cgroup",
        "etc/ld.so.cache",
        "dev/nvidia5",
    ],
)
def test_whatever_can_change_the_answer_asks_again(computer, monkeypatch, change):
    computer.has(A100)
    assert names() == [A100["name"]]
    computer.answers(gpus=[DISPLAY])
    if change == "host":
        monkeypatch.setattr("socket.gethostname", lambda: "another")
    elif change == "torch":
        computer.install("cu126")
    elif change == "a day":
        (kept,) = (computer.root.with_name("cache") / "devices").iterdir()
        os.utime(kept, (time.time() - 25 * 3600,) * 2)
    elif "/" in change:
        computer.write(change, "another")
    else:
        monkeypatch.setenv(change, "0")
    computer.new_process()
    assert names() == [DISPLAY["name"]]


def test_a_new_terminal_does_not_ask_again(computer):
    computer.has(A100)
    for number in (1, 2):
        computer.write("proc/self/cgroup", f"0::/user.slice/user-1000.slice/session-{number}.scope\n")
        computer.new_process()
        assert names()
    assert computer.times_asked == 1


def test_a_failure_is_not_kept_for_the_next_command(computer):
    computer.has(A100, error="CUDA unknown error\nmore")
    assert survey.survey() == survey.survey() == survey.Survey(error="CUDA unknown error")
    assert computer.times_asked == 1
    computer.answers(error="")
    computer.new_process()
    assert names() == [A100["name"]]


@pytest.mark.parametrize("damage", ["", "{", "3", "{}", "unwritable"])
def test_a_damaged_or_unwritable_cache_is_no_error(computer, monkeypatch, damage):
    computer.has(A100)
    assert names()
    (kept,) = (computer.root.with_name("cache") / "devices").iterdir()
    kept.write_text(damage)
    if damage == "unwritable":
        monkeypatch.setenv("SHARDWISE_CACHE", str(kept))  # a file, which stops even root
    computer.new_process()
    assert names() == [A100["name"]]


def test_torch_is_not_started_where_its_answer_is_known_or_not_needed(computer, monkeypatch):
    computer.write("bin/nvidia-smi")  # login nodes often have it
    assert plan(None, []).devices == "1 CPU process"
    assert "cu126" in plan(None, ["hardware=v100_32gb"]).warnings[0]
    computer.has(A100, build="cpu")
    assert plan(None, []).devices == "1 CPU process"
    computer.has(A100)
    assert plan(None, ["hardware=cpu"]).devices == "1 CPU process"
    assert plan(None, ["hardware=h100_80gb", "cluster=slurm", "strategy=ddp"]).devices == "8 x h100_80gb"
    for hidden in ("", "-1", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert not names()
    assert computer.times_asked == 0


@pytest.mark.parametrize("sign", ["usr/lib/wsl/lib/libcuda.so.1", "dev/nvgpu", "bin/nvidia-smi"])
def test_a_gpu_is_found_without_the_usual_device_file(computer, sign):
    """Under WSL, on a Jetson, and before the driver's first use."""
    computer.answers(gpus=[A100])
    computer.write(sign)
    if "smi" in sign:
        computer.has_card(NVIDIA, driver=False)
    assert names() == [A100["name"]]


@pytest.mark.parametrize(
    ("device", "compiled", "runs"),
    [
        ("sm_70", "sm_75 sm_80 compute_120", False),
        ("sm_89", "sm_80 sm_86 sm_90", True),
        ("sm_80", "sm_86", False),
        ("sm_90", "sm_86", False),
        ("sm_100", "sm_86 sm_90", False),
        ("sm_100", "sm_90 compute_90", True),
        ("sm_100", "sm_90a compute_90a", False),
        ("sm_90", "sm_90a", True),
        ("sm_103", "sm_100f", True),
        ("sm_120", "compute_100f", False),
        ("sm_121", "sm_120", True),
        ("gfx90a", "gfx90a:xnack- gfx942", True),
        ("gfx1103", "gfx1100", False),
        ("gfx1103", "gfx11-generic", True),
        ("gfx942", "sm_90", False),
        ("sm_90", "gfx942", False),
        ("sm_90", "", True),
    ],
)
def test_which_kernels_run_where(device, compiled, runs):
    assert installed.has_kernels(device, compiled.split()) == runs


def test_the_build_is_read_as_torch_gives_it_and_its_private_name_is_still_used():
    import torch

    build = installed.torch_build()
    assert (build.version, build.cuda, build.hip) == (torch.__version__, torch.version.cuda, torch.version.hip)
    assert "torch._C._cuda_getArchFlags()" in inspect.getsource(torch.cuda.get_arch_list)


_PLAN = """
import sys
from pathlib import Path
from shardwise.cli import main
from shardwise.hardware import cards
cards.ROOT = Path(sys.argv.pop(1))
try:
    main()
finally:
    assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_plan_asks_in_another_process_and_only_once(computer, monkeypatch):
    computer.has(gpu("NVIDIA H100 NVL", 93.1, (9, 0)))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(computer.torch.parent), *sys.path]))
    (computer.root / "torch.py").write_text("raise SystemExit('a file of the user')")
    for _ in range(2):
        result = run([sys.executable, "-P", "-c", _PLAN, computer.root, "plan", "model=llama3_1b"], cwd=computer.root)
        assert result.returncode == 0 and "1 x h100_nvl with 93.1 GiB" in result.stdout, result.stdout
    assert computer.times_asked == 1


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "error"), [("hang", "did not answer in 2 s"), ("crash", "status -6")])
def test_a_driver_that_hangs_or_crashes_is_reported_and_asked_again(computer, monkeypatch, fault, error):
    computer.has(A100, error=fault)
    computer.use_subprocess()
    with monkeypatch.context() as patch:
        patch.setattr(survey, "TIMEOUT_SECONDS", 2 if fault == "hang" else 60)
        assert error in survey.survey().error
    computer.answers(error="")
    computer.new_process()
    assert names() == [A100["name"]]
    assert survey.free_gib(1) == [pytest.approx(78.65)]


@pytest.mark.gpu
def test_the_probe_agrees_with_torch_in_this_process():
    import torch

    survey.forget()
    found = survey.survey().gpus
    torch.cuda.init()
    assert len(found) == torch.cuda.device_count()
    assert survey.compiled_architectures() == torch.cuda.get_arch_list()
    for index, each in enumerate(machine.gpus()):
        with torch.cuda.device(index):
            assert each.name == torch.cuda.get_device_name()
            assert each.memory_gib * 2**30 == torch.cuda.get_device_properties(index).total_memory
            assert each.bf16 == torch.cuda.is_bf16_supported(including_emulation=False)
            assert torch.version.hip or each.architecture == "sm_{}{}".format(*torch.cuda.get_device_capability())
            assert torch.ones(8, device="cuda").sum().item() == 8  # it has kernels
    (before,) = survey.free_gib(1)
    held = torch.ones(2**30, dtype=torch.uint8, device="cuda:0")
    survey.forget()
    assert survey.free_gib(1)[0] < before - 0.5 * held.numel() / 2**30
