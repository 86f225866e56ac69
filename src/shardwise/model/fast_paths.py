"""The fast kernels that a run could use, each compared with the plain computation on its device, at start-up."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl

from shardwise.data.packing import micro_batch
from shardwise.data.store import NO_LABEL, TokenSequence
from shardwise.model import loss
from shardwise.model.adapters import fuse_adapter
from shardwise.model.attention import Kernel, Scoring, cascade_kernel, efficient_kernel, flash_kernel, plain_kernel
from shardwise.model.batch import Batch
from shardwise.model.blueprint import Blueprint
from shardwise.model.compare import Results, fault_of, random_like
from shardwise.model.head import Bend
from shardwise.model.norm import FusedNorm
from shardwise.model.offload import offload_results
from shardwise.model.quantised import NF4, Blocks, FourBit, dequantise, quantise
from shardwise.model.stock import stock_model
from shardwise.spec.tables import FLASH_HEAD_SIZES

FUSED_KERNELS = {"flash_attention": flash_kernel, "efficient_attention": efficient_kernel}
_ROWS, _WIDTH = 50, 64


def find_faults(blueprint: Blueprint, device: torch.device) -> dict[str, str | None]:
    """By name, for each fast path that applies: why it cannot be used, or None."""
    config, layout, model = blueprint.config, blueprint.layout, blueprint.architecture
    dtype, master, faults = blueprint.compute_dtype, blueprint.master_dtype, dict[str, str | None]()
    head_sizes = {kind.head_dim for kind in model.kinds if not kind.has_cap_or_sinks} & {*FLASH_HEAD_SIZES}

    def check(name: str, results: Callable[[bool], Results], dtype: torch.dtype = dtype) -> None:
        faults[name] = fault_of(partial(results, True), partial(results, False), dtype)

    def kernel_fault(kernel: Kernel, implementation: str | None = None) -> str | None:
        found = (attention_fault(kernel, device, dtype, size, implementation) for size in sorted(head_sizes))
        return next(filter(None, found), None)

    if has_fused_attention(device, dtype) and head_sizes and model.packing != "single":
        faults[fused_attention(device)] = kernel_fault(FUSED_KERNELS[fused_attention(device)])
        if find_spec("flash_attn_interface") and torch.cuda.get_device_capability(device)[0] == 9:
            faults["flash_attention_3"] = kernel_fault(flash_kernel, "FA3")
    cascading = [kind.head_dim for kind in model.kinds if kind.heads and not (kind.has_cap_or_sinks or kind.window)]
    if device.type == "cpu" and cascading and model.packing != "single":
        faults["cascade_attention"] = attention_fault(cascade_kernel, device, dtype, cascading[0])
    if "fused_norm" not in model.obstacles:
        norm = stock_model(blueprint.stock_config, torch.device("meta")).get_submodule(model.paths.norm)
        check("fused_norm", partial(_norm_results, norm, device, dtype))
    if config.method.adapters:
        check("fused_adapter", partial(_adapter_results, config.method.rank, device, dtype))
    if config.method.spec.quantised:
        forms = set(blueprint.four_bit.values()) or {NF4}
        check("fused_dequantise", partial(_dequantise_results, sorted(forms), device, dtype))
    if layout.fused_loss:
        check("fused_loss", partial(_loss_results, {"fused_loss"}, dtype, device))
    # On a CPU, torch has no 16-bit product with an fp32 result, and oneDNN none that adds to one.
    if layout.fused_loss and not faults["fused_loss"] and device.type == "cuda" and model.trains_head(config.method):
        check("fused_head_gradient", partial(_loss_results, {"fused_loss", "fused_head_gradient"}, dtype, device))
    if layout.fused_optimizer:
        where = torch.device("cpu") if layout.offloads else device
        check("fused_optimizer", partial(_optimizer_results, where, master), master)
    if layout.offload_activations:
        check("offload_activations", partial(offload_results, device, dtype))
    return faults


def has_fused_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32


def fused_attention(device: torch.device) -> str:
    """Which of `FUSED_KERNELS` a GPU has."""
    return "flash_attention" if torch.cuda.get_device_capability(device) >= (8, 0) else "efficient_attention"


def attention_fault(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int, implementation: str | None = None
) -> str | None:
    """With a shared prefix, over more than one of the kernel's tiles, and with and without a window."""
    rows = [np.array([*range(9), *[ending] * length], np.int32) for ending, length in ((20, 14), (21, 1), (22, 150))]
    batch = Batch(micro_batch([TokenSequence(row, row) for row in rows], share=True), device)
    shapes = [(len(batch.sizes), heads, head_size) for heads in (6, 2, 2)]  # 2 groups of 3, which no mix-up can hide in
    query, key, value = inputs = _random(device, dtype, *shapes)

    def results(candidate: Kernel, implementation: str | None = None) -> Results:
        with _flash_implementation(implementation):
            outputs = [candidate(query, key, value, batch, Scoring(head_size**-0.5, window)) for window in (None, 5)]
            return [group for output in outputs for group in _with_gradients(output, inputs)]

    return fault_of(partial(results, kernel, implementation), partial(results, plain_kernel), dtype)


@contextmanager
def _flash_implementation(name: str | None) -> Iterator[None]:
    if not name:
        yield
        return
    activate_flash_attention_impl(name)
    try:
        yield
    finally:
        restore_flash_attention_impl()


def _norm_results(stock: nn.Module, device: torch.device, dtype: torch.dtype, fast: bool) -> Results:
    norm: Any = copy.deepcopy(stock)
    hidden, weight = _random(device, dtype, (_ROWS, len(norm.weight)), norm.weight.shape)
    norm.weight = nn.Parameter(weight)
    with _autocast(device, dtype):
        output = (FusedNorm(norm) if fast else norm)(0.003 * hidden)  # small enough for epsilon to count
    return _with_gradients(output, [hidden, norm.weight])


def _adapter_results(rank: int, device: torch.device, dtype: torch.dtype, fast: bool) -> Results:
    from peft import LoraConfig, inject_adapter_in_model

    settings = LoraConfig(r=rank, lora_alpha=rank / 2, target_modules=["0"])
    model = inject_adapter_in_model(settings, nn.Sequential(nn.Linear(_WIDTH, 2 * _WIDTH))).to(device, dtype)
    for seed, parameter in enumerate(model.parameters(), 1):
        parameter.data = random_like(parameter, seed)
    if fast:
        fuse_adapter(model[0])
    (inputs,) = _random(device, dtype, (1, _ROWS, _WIDTH))
    with _autocast(device, dtype):
        output = model(inputs)
    return _with_gradients(output, [inputs, *(value for value in model.parameters() if value.requires_grad)])


def _dequantise_results(forms: list[FourBit], device: torch.device, dtype: torch.dtype, fast: bool) -> Results:
    def unpacked(form: FourBit) -> Tensor:
        codes, scales = quantise(random_like(torch.empty(_WIDTH, max(form.block, NF4.block))), device)
        blocks = Blocks(codes.view(-1, form.block // 2)[:_WIDTH], scales[:_WIDTH])  # any codes will do for any form
        return dequantise(blocks, (_WIDTH, form.block), dtype, form, fused=fast)

    return [[unpacked(form)] for form in forms]


def _loss_results(fast_paths: set[str], dtype: torch.dtype, device: torch.device, fast: bool) -> Results:
    """Of two chunks, with a bias, a scale and a cap, and with weights that come early and late."""
    labels = torch.arange(loss.LOSS_CHUNK_LABELS + 3, device=device) % (_ROWS + 1)
    hidden, weight, bias = _random(device, dtype, (len(labels), _WIDTH), (_ROWS, _WIDTH), (_ROWS,))
    head = loss.LossHead(nn.Parameter(weight / _WIDTH**0.5), dtype, fast_paths if fast else (), nn.Parameter(bias))
    head.bend = Bend(scale=0.75, cap=3.0)
    weights = (labels < _ROWS) * (1 + labels % 2.0)
    labels = labels.where(labels < _ROWS, NO_LABEL)
    early, late = (head(hidden, labels, each)[0] for each in (weights, lambda losses: weights * losses.tanh()))
    return _with_gradients(early + late, [hidden, *head.parameters()])


def _optimizer_results(device: torch.device, dtype: torch.dtype, fast: bool) -> Results:
    (start,) = _random(device, dtype, (_ROWS, _WIDTH))
    weight = start.detach().clone()
    optimizer = torch.optim.AdamW([weight], lr=1, weight_decay=0.1, fused=fast)
    for seed in (1, 2):
        weight.grad = random_like(weight, seed)
        optimizer.step()
    return [[weight - start], *([optimizer.state[weight][kind]] for kind in ("exp_avg", "exp_avg_sq"))]


def _random(device: torch.device, dtype: torch.dtype, *shapes: Any) -> list[Tensor]:
    empties = (torch.empty(shape, device=device, dtype=dtype) for shape in shapes)
    return [tensor.requires_grad_() for tensor in map(random_like, empties, count(1))]


def _with_gradients(output: Tensor, inputs: list[Tensor]) -> Results:
    return [[tensor] for tensor in (output, *torch.autograd.grad(output, inputs, random_like(output)))]


def _autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
