"""A machine with GPUs, made of files: its /dev, /sys and /proc, and a stand-in for torch."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

from shardwise.hardware import cards, installed, probe, survey
from shardwise.planner import resolve

# The first is what torch 2.11.0 and 2.14.1 answer; the second is from torch.cuda's table of its releases.
BUILDS = {
    "cu130": ("13.0", None, "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"),
    "cu126": ("12.6", None, "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"),
    "rocm": (None, "7.1", "gfx90a gfx942 gfx1100"),
    "cpu": (None, None, None),
}
NVIDIA, AMD, INTEL = "0x10de", "0x1002", "0x8086"


def gpu(name, gib, capability=(0, 0), gfx="", integrated=False):
    size = int(gib * 2**30)
    major, minor = capability
    return {
        "name": name,
        "total_memory": size,
        "free": size - 2**29,
        "major": major,
        "minor": minor,
        "gcnArchName": gfx or name,
        "is_integrated": int(integrated),
    }


A100 = gpu("NVIDIA A100-SXM4-80GB", 79.15, (8, 0))
V100 = gpu("Tesla V100-SXM2-32GB", 31.75, (7, 0))
DISPLAY = gpu("NVIDIA T400", 1.8, (7, 5))
SLICE = gpu("NVIDIA A100 80GB PCIe MIG 2g.20gb", 19.5, (8, 0))


class Computer:
    """The probe's own code runs: in this process, which is quick, or after `use_subprocess` as it does for users."""

    def __init__(self, folder, monkeypatch):
        self.root, self.torch, self._monkeypatch = folder / "root", folder / "site" / "torch", monkeypatch
        self.torch.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("stand_in_torch.py"), self.torch / "__init__.py")
        self._spec = importlib.util.spec_from_file_location("torch", self.torch / "__init__.py")
        self._packages, self._real_ask = {"torch": self._spec, "deepspeed": object()}, survey._ask
        for name in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("SHARDWISE_CACHE", str(folder / "cache"))
        monkeypatch.setenv("PATH", str(self.root / "bin"))
        monkeypatch.setattr(cards, "ROOT", self.root)
        monkeypatch.setattr(installed, "find_spec", self._packages.get)
        monkeypatch.setattr(survey, "_ask", self._ask)
        resolve._search_once.cache_clear()
        self.install("cu130")

    def install(self, build):
        cuda, hip, compiled = BUILDS[build]
        lines = f"__version__ = '2.14.1+{build}'\ncuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\n"
        (self.torch / "version.py").write_text(lines)
        self.answers(hip=hip, compiled=compiled)
        self.new_process()

    def has(self, *gpus, build="cu130", error=""):
        """With their driver, and without nvidia-smi."""
        self.install(build)
        self.answers(gpus=gpus, error=error)
        for index in range(len(gpus)):
            self.write("dev/kfd" if build == "rocm" else f"dev/nvidia{index}")

    def has_card(self, vendor, kind="0x030000", driver=True, gib=None):
        folder = f"sys/bus/pci/devices/{vendor}"
        files = {"vendor": vendor, "class": kind, "driver": driver, "mem_info_vram_total": gib and int(gib * 2**30)}
        for name, value in files.items():
            if value:
                self.write(f"{folder}/{name}", f"{value}\n")

    def answers(self, **changes):
        path = self.torch / "machine.json"
        before = json.loads(path.read_text()) if path.exists() else {"gpus": [], "error": ""}
        path.write_text(json.dumps(before | changes))

    def write(self, name, text=""):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def remove_deepspeed(self):
        del self._packages["deepspeed"]
        resolve._search_once.cache_clear()

    def use_subprocess(self):
        self._monkeypatch.setattr(survey, "_ask", self._real_ask)
        self._monkeypatch.syspath_prepend(self.torch.parent)

    @property
    def times_asked(self):
        return len(path.read_text()) if (path := self.torch / "imports").exists() else 0

    @staticmethod
    def new_process():
        for cached in (installed.torch_build, survey._kept_answer, survey._free_gib):
            cached.cache_clear()

    def _ask(self, *question):
        torch = importlib.util.module_from_spec(self._spec)
        self._spec.loader.exec_module(torch)
        with mock.patch.dict(sys.modules, torch=torch):
            return json.loads(json.dumps(probe.answer(*question)))


@pytest.fixture
def computer(tmp_path, monkeypatch):
    yield Computer(tmp_path, monkeypatch)
    Computer.new_process()
