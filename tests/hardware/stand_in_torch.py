"""What the probe uses of a GPU build of torch. It is copied to `torch/__init__.py`, beside `machine.json`."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

_FOLDER = Path(__file__).parent
_MACHINE = json.loads((_FOLDER / "machine.json").read_text())
with (_FOLDER / "imports").open("a") as _imports:
    _imports.write("+")
print("A library says something", end="")


def _visible():
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = _MACHINE["gpus"]
    if chosen and chosen.startswith("MIG-"):  # CUDA lists only the first slice
        return gpus[:1]
    return gpus if chosen is None else [gpus[int(index)] for index in chosen.split(",") if int(index) < len(gpus)]


def _init():
    if _MACHINE["error"] == "hang":
        time.sleep(60)
    if _MACHINE["error"] == "crash":
        os.abort()
    if _MACHINE["error"] or not _visible():
        raise RuntimeError(_MACHINE["error"] or "No CUDA GPUs are available")


def _mem_get_info(index):
    gpu = _visible()[index]
    if isinstance(gpu["free"], str):
        raise RuntimeError(gpu["free"])
    return gpu["free"], gpu["total_memory"]


version = SimpleNamespace(hip=_MACHINE["hip"])
_C = SimpleNamespace(_cuda_getArchFlags=lambda: _MACHINE["compiled"])
cuda = SimpleNamespace(
    init=_init,
    get_arch_list=lambda: _MACHINE["compiled"].split(),
    device_count=lambda: len(_visible()),
    get_device_properties=lambda index: SimpleNamespace(**_visible()[index]),
    mem_get_info=_mem_get_info,
)
