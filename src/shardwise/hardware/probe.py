"""Asks torch a question, and prints the answer as a line of JSON: `python -m shardwise.hardware.probe gpus`."""

import json
import sys
from collections.abc import Callable
from typing import Any

from shardwise.errors import first_line

REPLY_MARK = "shardwise-probe: "  # libraries print too


def build() -> dict[str, Any]:
    """The name is private, and tests/hardware/test_devices.py watches it.

    `torch.cuda.get_arch_list` reads the same, but in torch 2.11 answers nothing on a login node.
    """
    import torch

    return {"architectures": (torch._C._cuda_getArchFlags() or "").split()}


def gpus() -> dict[str, Any]:
    """In CUDA's own order. It makes no context, so it takes no memory, and works on a GPU that is in exclusive use."""
    import torch

    torch.cuda.init()  # raises with the cause; and until then device_count asks NVML, which miscounts MIG slices
    found = [
        {
            "name": gpu.name,
            "bytes": gpu.total_memory,
            "architecture": gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}",
            "bf16": bool(torch.version.hip) or gpu.major >= 8,  # torch's own rule, whose function needs a context
            "integrated": bool(gpu.is_integrated),
        }
        for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    ]
    return {"architectures": torch.cuda.get_arch_list(), "gpus": found}


def free(count: str) -> dict[str, Any]:
    import torch

    def free_bytes(index: int) -> int:
        try:
            return torch.cuda.mem_get_info(index)[0]
        except RuntimeError as error:
            if any(words in str(error) for words in ("out of memory", "busy or unavailable")):
                return 0  # not even a context can be made
            raise

    return {"free_bytes": [free_bytes(index) for index in range(int(count))]}


def answer(question: str, *arguments: str) -> dict[str, Any]:
    questions: dict[str, Any] = {"build": build, "gpus": gpus, "free": free}
    return attempt(lambda: questions[question](*arguments))


def attempt(find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return find()
    except Exception as error:  # a broken install raises OSError and ImportError, a broken driver RuntimeError
        return {"error": first_line(error)}


def reply(found: dict[str, Any]) -> None:
    print(f"\n{REPLY_MARK}{json.dumps(found)}", flush=True)


if __name__ == "__main__":
    reply(answer(*sys.argv[1:]))
