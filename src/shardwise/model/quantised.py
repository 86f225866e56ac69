"""Frozen linear layers in 4 bits, through bitsandbytes, and FP8 weights as floats.

A 4-bit weight is one flat byte tensor, its codes and then its blocks' fp32 scales. It needs no other state, so FSDP
can shard it like any parameter.
"""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class FourBit(NamedTuple):
    kind: str
    block: int  # the values that share a scale

    @classmethod
    def of(cls, state: dict[str, Any]) -> Self:
        return cls(state["quant_type"], state["blocksize"])


NF4 = FourBit("nf4", 64)


def quantise(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight.float(), blocksize=NF4.block, quant_type=NF4.kind)
    return pack(codes, state.absmax)


def pack(codes: Tensor, scales: Tensor) -> Tensor:
    return torch.cat([codes.flatten().view(torch.uint8), scales.view(torch.uint8)])


def dequantise(packed: Tensor, shape: tuple[int, ...], dtype: torch.dtype, form: FourBit = NF4) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    code_bytes = _code_bytes(shape)
    scales = packed[code_bytes:].clone().view(torch.float32)  # a view needs an aligned address
    state = QuantState(scales, shape=torch.Size(shape), blocksize=form.block, quant_type=form.kind, dtype=dtype)
    return dequantize_4bit(packed[:code_bytes, None], state)


def scaled(weight: Tensor, scales: Tensor, block: tuple[int, ...]) -> Tensor:
    """An FP8 matrix times the scale of each block. The last blocks of each axis may be short."""
    (rows, columns), values = weight.shape, weight.float()
    by_row = scales.float().view(math.ceil(rows / block[0]), -1).repeat_interleave(block[0], 0)[:rows]
    for index, start in enumerate(range(0, columns, block[1])):
        values[:, start : start + block[1]] *= by_row[:, index, None]
    return values


class QuantisedLinear(nn.Module):
    def __init__(self, original: nn.Linear, dtype: torch.dtype, form: FourBit = NF4) -> None:
        super().__init__()
        self.shape, self.compute_dtype, self.form = (original.out_features, original.in_features), dtype, form
        size = _code_bytes(self.shape) + 4 * math.ceil(math.prod(self.shape) / form.block)
        self.weight = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)
        self.bias = original.bias

    def forward(self, inputs: Tensor) -> Tensor:
        output = _QuantisedProduct.apply(inputs.to(self.compute_dtype), self.weight, self.shape, self.form)
        return output if self.bias is None else output + self.bias


class _QuantisedProduct(torch.autograd.Function):
    """Unpacks the weight again in the backward pass; keeping it would undo the saving."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor, shape: tuple[int, int], form: FourBit) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.shape, ctx.form = shape, form
        return linear(inputs, dequantise(packed, shape, inputs.dtype, form))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad @ dequantise(ctx.saved_tensors[0], ctx.shape, grad.dtype, ctx.form), None, None, None


def _code_bytes(shape: tuple[int, ...]) -> int:
    return math.ceil(math.prod(shape) / 2)
