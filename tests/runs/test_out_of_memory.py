"""Every way of running out of memory is known for what it is, and nothing else is taken for one."""

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

from shardwise.errors import is_out_of_memory, out_of_memory_cause
from tests.runs.project import assert_same_curve, status, steps_of

NCCL = "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed.\n"
NVML = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/{}.cpp":1165, please report a bug to PyTorch.'
ABORT = "terminate called after throwing an instance of 'c10::AcceleratorError'\n  what():  CUDA error: out of memory\n"


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 2.00 MiB.",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "CUDA driver error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        f"{NCCL}Last error:\nCuda failure 2 'out of memory'",
        f"{NCCL}Last error:\nCuda failure 'out of memory'",
        f"{NCCL}Last error:\nFailed to CUDA calloc async 608 bytes",
        "Triton Error [CUDA]: out of memory",
        NVML.format("CUDACachingAllocator"),
        "HIP out of memory. Tried to allocate 124.00 MiB.",
        "HIP error: out of memory",
        "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
        "unable to mmap 4096 bytes from file <model.safetensors>: Cannot allocate memory (12)",
        "std::bad_alloc",
    ],
)
def test_the_words_of_each_library(text):
    assert is_out_of_memory(RuntimeError(text))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"),
        RuntimeError(f"{NCCL}Last error:\nCuda failure 999 'unknown error'"),
        RuntimeError(NVML.format("PeerToPeerAccess")),
        RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 101376"),
        torch.OutOfMemoryError("out of resource: triton_mm Required: 131072 Hardware limit:101376"),
        RuntimeError("No valid triton configs. OutOfMemoryError: out of resource: triton_mm Required: 131072"),
        FileNotFoundError(2, "No such file or directory", "/data/out of memory/rows.jsonl"),
        OSError(28, "No space left on device"),
    ],
    ids=str,
)
def test_other_errors(error):
    assert not is_out_of_memory(error)


def test_real_failures_of_the_host():
    for allocate in (lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)):
        with pytest.raises((RuntimeError, MemoryError)) as raised:
            allocate()
        assert is_out_of_memory(raised.value)


def test_an_error_that_dynamo_has_wrapped():
    def backend(graph, inputs):
        raise torch.OutOfMemoryError("Allocation on device")

    with pytest.raises(BackendCompilerFailed) as raised:
        torch.compile(lambda tensor: tensor + 1, backend=backend)(torch.ones(1))
    assert out_of_memory_cause(raised.value) == "Allocation on device"


def test_chains_are_followed_unless_they_were_cut():
    def raised_after(link):
        try:
            try:
                bytearray(2**60)
            except MemoryError as cause:
                if link == "context":
                    raise KeyError("tidying up")  # noqa: B904
                raise KeyError("wrapped") from cause if link == "cause" else None
        except KeyError as error:
            return error

    assert [is_out_of_memory(raised_after(link)) for link in ("context", "cause", "none")] == [True, True, False]
    assert is_out_of_memory(ExceptionGroup("saving", [KeyError(), raised_after("cause")]))
    circle = KeyError()
    circle.__cause__ = circle
    assert not is_out_of_memory(circle)


FAULTS = f"""
import os, sys
if "RANK" in os.environ and (faults := sorted(os.listdir(os.environ["FAULTS"]))):
    import torch.distributed as dist
    os.remove(os.path.join(os.environ["FAULTS"], faults[0]))

    def at_start(*arguments, **options):
        raise dist.DistBackendError({NCCL!r} + "Last error:\\nCuda failure 2 'out of memory'")

    def in_a_step(*arguments):
        print({ABORT!r}, file=sys.stderr, flush=True)
        os.abort()

    if faults[0] == "1-at-start":
        dist.init_process_group = at_start
    else:
        import torch
        torch.nn.Embedding.forward = in_a_step
"""


@pytest.mark.slow
def test_auto_steps_down_after_a_failure_at_start_and_after_an_abort(project, tmp_path):
    """The first launch cannot write to run.json, and the second cannot even report."""
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    (faults := tmp_path / "faults").mkdir()
    for name in ("1-at-start", "2-in-a-step"):
        (faults / name).touch()
    settings = ["compute.micro_tokens=auto", f"cluster.env.PYTHONPATH={tmp_path}", f"cluster.env.FAULTS={faults}"]
    output = project.train(tmp_path / "run", "run.stop_after=4", *settings, timeout=600)
    assert output.count("Out of memory. Continuing with a leaner layout") == 2
    assert [launch["reason"] for launch in status(tmp_path / "run")["launches"]] == ["out_of_memory", "stop_after"]
    assert_same_curve(steps_of(tmp_path / "run"), project.unbroken(4))
