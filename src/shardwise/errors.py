"""The ways a command ends without a traceback, and how to know that memory ran out."""

import difflib
import errno
import re
import shlex
from collections.abc import Iterable

PEER_DIED_EXIT_CODE = 70  # of a rank that ends only because another did
NO_SWEEP_AFTER = "--after queues one run, and not a sweep. Submit the sweep when that run has finished."

# Only torch's caching allocator has a class for it. Each phrase names its library, so that a user's text cannot match.
_OUT_OF_MEMORY = re.compile(
    r"""
    (CUDA|HIP)(\ driver)?(\ error:)?\ out\ of\ memory      # the caching allocator, the runtime, pinned memory
    | (cuda|hip)Error(MemoryAllocation|OutOfMemory) | CUDA_ERROR_OUT_OF_MEMORY
    | _STATUS_ALLOC_FAILED | _ALLOCATION_FAILED            # cuBLAS, cuDNN and their kin
    | rocblas_status_memory_error | miopenStatusAllocFailed | HSA_STATUS_ERROR_OUT_OF_RESOURCES
    | (Cuda|CUDA|HIP)\ failure:?\ (\d+\ )?'out\ of\ memory'  # NCCL and RCCL
    | Failed\ to\ CUDA\ (host\ alloc|[cm]alloc)
    | Triton\ Error\ \[\w+\]:.*out\ of\ memory
    | Error\ out\ of\ memory\ at\ line                     # bitsandbytes
    | NVML_SUCCESS\ ==\ r\ INTERNAL\ ASSERT\ FAILED\ at\ \S*CachingAllocator  # on MIG, while it writes its report
    | DefaultCPUAllocator:\ (can't\ allocate|not\ enough)\ memory | std::bad_alloc | \bMemoryError:
    | \[Errno\ 12\] | Cannot\ allocate\ memory\ \((os\ error\ )?12\)
    """,
    re.VERBOSE,
)
_ON_THE_HOST = re.compile(r"oom.kill|DefaultCPUAllocator|bad_alloc|\bMemoryError|Cannot allocate memory|host alloc")


class UserError(Exception):
    """A mistake in the user's input. The message names the cause and the fix; the command exits 2."""


class UnrunnableError(UserError):
    """Settings that are each valid, but cannot run together or here. A sweep skips such a trial."""


class RunError(Exception):
    """A run that started and then failed; the command exits 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run cleanly; the command exits 128 + the signal's number."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def not_one_run(sweep: object, given_as: str = "") -> UserError:
    ranking = shlex.join(["shardwise", "status", str(sweep)])
    return UserError(f"{given_as}{sweep} is a sweep. Name one of its trials; `{ranking}` ranks them.")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether device or host memory ran out, in this error or in one that led to it."""
    return out_of_memory_cause(error) is not None


def out_of_memory_cause(error: BaseException) -> str | None:
    """The line that says so."""
    waiting: list[BaseException | None] = [error]
    seen: set[int] = set()
    while waiting:
        if (each := waiting.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        text = str(each)
        if line := out_of_memory_line(text):
            return line
        # torch also raises its class for a kernel that wants more shared memory than the GPU has, at any batch size.
        is_torchs = type(each).__name__ == "OutOfMemoryError" and "out of resource" not in text
        if is_torchs or isinstance(each, MemoryError) or (isinstance(each, OSError) and each.errno == errno.ENOMEM):
            return text.partition("\n")[0] or type(each).__name__
        # Dynamo and Inductor raise `from None`, and keep the error as `inner_exception`.
        waiting += [each.__cause__ if each.__suppress_context__ else each.__context__]
        waiting += [getattr(each, "inner_exception", None), *getattr(each, "exceptions", ())]
    return None


def out_of_memory_line(text: str) -> str | None:
    """The first line in which a library says that memory ran out."""
    return next((line.strip() for line in text.splitlines() if _OUT_OF_MEMORY.search(line)), None)


def is_host_memory(cause: str) -> bool:
    return bool(_ON_THE_HOST.search(cause))


def out_of_memory_message(who: str, cause: str) -> str:
    fix = "Lower compute.micro_tokens"
    if is_host_memory(cause):
        fix = "It was the host's: give the run more RAM (cluster.memory_per_device_gib), offload less, or on CPUs "
        fix += "lower compute.micro_tokens"
    return f"{who} ran out of memory. {fix}; see `shardwise plan`. {cause}"


def first_line(error: BaseException | str) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def suggest(typed: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, with a leading space; empty when none is near."""
    nearest = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
