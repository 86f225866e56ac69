"""Libraries, extras and build tools."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from shardwise.assets import asset_folder
from shardwise.config import Config
from shardwise.config.schema.run import TRACKERS
from shardwise.doctor.finding import Finding, missing
from shardwise.engines.zero.nvme import missing_for_nvme
from shardwise.hardware import machine
from shardwise.hardware.installed import needs_deepspeed
from shardwise.launchers.scripts import program_folders

# Those whose version decides how a run behaves. The others are named only when they are out of range.
_MAIN_LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed", "peft", "datasets")


def tested_versions() -> dict[str, str]:
    path = asset_folder("conf").with_name("constraints.txt")
    pins = re.findall(r"^([\w.-]+)==([^\s;+]+)", path.read_text() if path.is_file() else "", re.MULTILINE)
    return {canonicalize_name(name): version for name, version in pins}


def libraries() -> Iterator[Finding]:
    tested = tested_versions()
    for requirement in map(Requirement, metadata.requires("shardwise") or []):
        name = canonicalize_name(requirement.name)
        if requirement.marker is not None or (name == "deepspeed" and not _installed(name)):  # `extras` tells of those
            continue
        finding = judge_version(requirement, _installed(name), tested.get(name))
        if name == "torch" and finding.status == "warning":  # the cluster's driver chooses it, and all are supported
            finding = judge_version(requirement, _installed(name), None)
        if finding.status == "failed" or name in _MAIN_LIBRARIES:
            yield finding


def judge_version(requirement: Requirement, installed: str | None, tested: str | None) -> Finding:
    name = requirement.name
    install = shlex.join(["pip", "install", f"{name}=={tested}" if tested else str(requirement)])
    if installed is None:
        return Finding("failed", name, "is not installed", install)
    if not requirement.specifier.contains(installed, prereleases=True):
        return Finding("failed", name, f"{installed} is outside {requirement.specifier}", install)
    if tested and Version(installed).release != Version(tested).release:
        return Finding("warning", name, f"{installed} is allowed, but {tested} is the tested one", install)
    return Finding("ok", name, f"{installed}, " + ("as tested" if tested else f"within {requirement.specifier}"))


def extras(config: Config) -> Iterator[Finding]:
    uses = {
        name: (f"monitor.trackers={name}", f"'shardwise[{name}]'", name in config.monitor.trackers) for name in TRACKERS
    }
    uses["bitsandbytes"] = ("method=qlora", "bitsandbytes", config.method.spec.quantised)
    for name, (setting, package, needed) in uses.items():
        if find_spec(name):
            yield Finding("ok", name, f"installed, for {setting}")
        else:
            yield missing(name, f"not installed; {setting} needs it", f"pip install {package}", needed)
    if not _installed("deepspeed"):
        needed = needs_deepspeed(config)
        detail = "not installed; strategy=zero0 to zero3, offload=cpu_optimizer and offload=nvme need it"
        pin = tested_versions().get("deepspeed")
        yield missing("deepspeed", detail, "pip install deepspeed" + (f"=={pin}" if pin else ""), needed)


def build_tools(config: Config) -> Iterator[Finding]:
    nvme = config.offload.name == "nvme"
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler:
        yield Finding("ok", "compiler", compiler)
    else:
        detail = "no C++ compiler; offload=nvme needs one, and so does compute.compile on a CPU"
        needed = nvme or (config.compute.compile is True and not machine.gpus())
        yield missing("compiler", detail, "Install g++, load its module, or set CXX.", needed)
    if ninja := shutil.which("ninja", path=os.pathsep.join([program_folders(), os.environ.get("PATH", "")])):
        yield Finding("ok", "ninja", ninja)
    else:
        yield missing("ninja", "not found; offload=nvme needs it", "pip install ninja", nvme)
    if lacking := missing_for_nvme():
        yield missing("libaio", f"offload=nvme needs {lacking}", "Install that, or use offload=cpu.", nvme)
    else:
        yield Finding("ok", "libaio", "its headers are found, for offload=nvme")


def missing_for_compiling(on_gpu: bool) -> str | None:
    if on_gpu and not find_spec("triton"):
        return "Triton is not installed"
    variable, usual = ("CC", ("gcc", "clang")) if on_gpu else ("CXX", ("g++",))
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else usual)):
        return f"no compiler: install {usual[0]}, or set {variable}"
    return None


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
