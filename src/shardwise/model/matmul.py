"""Matrix products: the tuning for one kind of CPU, and a device's measured rate.

On AMD CPUs torch multiplies fp32 with MKL, which leaves AVX-512 unused there. oneDNN, which torch also ships, uses it.
"""

import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.model.blueprint import Blueprint
from shardwise.model.loss import LossHead
from shardwise.model.packed import PackedModel
from shardwise.private import onednn_linear


def tune_for_this_cpu(model: PackedModel, blueprint: Blueprint) -> None:
    """By the kind of CPU and not by timing, so that a continued run rounds as it did before."""
    applies = blueprint.config.hardware.is_cpu and not blueprint.layout.compiled
    if applies and _fastest_product(torch.device("cpu"), blueprint.compute_dtype) is _onednn_product:
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _OneDnnLinear
            elif isinstance(module, LossHead):
                module.product = _onednn_product


def measured_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s, for a device that has no data sheet.

    A CPU's is one thread's rate on its own clock, times the threads. By the wall clock, a machine that was busy at the
    start would show an MFU above 100% later.
    """
    if device.type == "cuda":
        return matmul_rate(device, dtype)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return threads * matmul_rate(device, dtype, time.thread_time)
    finally:
        torch.set_num_threads(threads)


def matmul_rate(device: torch.device, dtype: torch.dtype, clock: Callable[[], float] = time.perf_counter) -> float:
    size = 4096 if device.type == "cuda" else 768
    matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), list[float]()
    while len(seconds) < 5 or sum(seconds) < 0.15:  # the first few pay for page faults and cold caches
        started = clock()
        _fastest_product(device, dtype)(matrix, matrix)[0, 0].item()
        seconds.append(clock() - started)
    return 2 * size**3 / min(seconds)


def _fastest_product(device: torch.device, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor]:
    applies = device.type == "cpu" and dtype == torch.float32 and _onednn_is_faster()
    return _onednn_product if applies else torch.nn.functional.linear


@cache
def _onednn_is_faster() -> bool:
    cpus = Path("/proc/cpuinfo")
    is_amd = cpus.is_file() and "AuthenticAMD" in cpus.read_text()
    is_wanted = os.environ.get("SHARDWISE_ONEDNN") != "0" and torch.backends.mkldnn.is_available()
    return is_wanted and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _onednn_product(inputs: Tensor, weight: Tensor) -> Tensor:
    return onednn_linear(inputs, weight, None)


class _OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if type(self.weight) is not nn.Parameter:  # split over ranks
            return super().forward(inputs)
        return _Linear.apply(inputs, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        wants_inputs, wants_weight, wants_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            _onednn_product(grad, weight.T) if wants_inputs else None,
            _onednn_product(rows.T, inputs.flatten(0, -2).contiguous().T) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )
