"""Frozen linear layers in 4 bits, in bitsandbytes' format, and FP8 and MXFP4 weights as floats.

A 4-bit weight is two tensors of bytes with a row for each block of values: its codes, and its fp32 scale. FSDP shards
them like any parameter, and so gives each rank whole blocks.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from shardwise.spec.tables import NF4_BLOCK

_BLOCKS_AT_ONCE = 2**18  # bounds the fp32 copies


class FourBit(NamedTuple):
    kind: str
    block: int  # the values that share a scale

    @classmethod
    def of(cls, state: dict[str, Any]) -> Self:
        return cls(state["quant_type"], state["blocksize"])


NF4 = FourBit("nf4", NF4_BLOCK)


class Blocks(NamedTuple):
    weight: Tensor  # the codes, two to a byte
    scales: Tensor

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, form: FourBit) -> Self:
        return cls(_in_rows(codes.flatten().view(torch.uint8), form.block // 2), scales[:, None].view(torch.uint8))


def quantise(values: Tensor, device: torch.device) -> Blocks:
    """To NF4, as bitsandbytes does on a CPU. Its CUDA kernel may round otherwise, and a merge needs these codes."""
    levels = _levels(NF4, device)
    midpoints, codes, scales = (levels[:-1] + levels[1:]) / 2, [], []
    for part in _in_rows(values.flatten(), NF4.block).split(_BLOCKS_AT_ONCE):
        part = part.to(device).float()
        scales.append(part.abs().amax(1))
        nearest = torch.bucketize(part * scales[-1].clamp(min=1e-38).reciprocal()[:, None], midpoints, out_int32=True)
        codes.append((nearest[:, ::2] * 16 + nearest[:, 1::2]).to(torch.uint8))
    return Blocks.of(torch.cat(codes), torch.cat(scales), NF4)


def dequantise(
    blocks: Blocks, shape: Sequence[int], dtype: torch.dtype, form: FourBit = NF4, fused: bool = False
) -> Tensor:
    codes, scales, count = blocks.weight, blocks.scales.view(torch.float32), math.prod(shape)
    if fused:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        # A row for each block: the AVX-512 kernel takes wrong scales where a block goes on into the next row.
        rows = torch.Size((len(codes), form.block))
        state = QuantState(scales.flatten(), shape=rows, blocksize=form.block, quant_type=form.kind, dtype=dtype)
        values = dequantize_4bit(codes.view(-1, 1), state)
    else:
        levels = _levels(form, codes.device)
        pairs = torch.cartesian_prod(levels, levels)  # what each byte stands for
        values = pairs.index_select(0, codes.flatten().int()).view(len(codes), -1).mul_(scales)
    return values.view(-1)[:count].view(*shape).to(dtype)


def scaled(weight: Tensor, scales: Tensor, block: tuple[int, ...]) -> Tensor:
    """An FP8 matrix times the scale of each block. The last blocks of each axis may be short."""
    (rows, columns), values = weight.shape, weight.float()
    by_row = scales.float().view(math.ceil(rows / block[0]), -1).repeat_interleave(block[0], 0)[:rows]
    for index, start in enumerate(range(0, columns, block[1])):
        values[:, start : start + block[1]] *= by_row[:, index, None]
    return values


def from_mxfp4(codes: Tensor, exponents: Tensor) -> Tensor:
    """Experts' matrices as [experts, inputs, outputs], in bf16, which holds each value exactly."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.bfloat16)
    levels = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(levels, levels).flip(1)  # a byte's low half comes first
    experts, outputs, blocks, width = codes.shape
    values = torch.empty(experts, 2 * blocks * width, outputs, dtype=torch.bfloat16)
    for matrix, own_codes, own_exponents in zip(values, codes, exponents, strict=True):
        scales = torch.exp2(own_exponents.float() - 127)[..., None]
        matrix.copy_((pairs[own_codes.int()].flatten(2) * scales).flatten(1).T)
    return values


class QuantisedLinear(nn.Module):
    def __init__(self, original: Any, dtype: torch.dtype, form: FourBit, fused: bool, is_transposed: bool) -> None:
        super().__init__()
        self.shape, self.compute_dtype, self.is_transposed = list(original.weight.shape), dtype, is_transposed
        self.kind, self.block, self.fused = *form, fused
        blocks = math.ceil(math.prod(self.shape) / form.block)
        self.weight, self.scales = (
            nn.Parameter(torch.empty(blocks, width, dtype=torch.uint8, device="meta"), requires_grad=False)
            for width in (form.block // 2, 4)
        )
        self.bias = original.bias

    def forward(self, inputs: Tensor) -> Tensor:
        settings = self.shape, self.kind, self.block, self.fused
        output = _product(inputs.to(self.compute_dtype), self.weight, self.scales, *settings, not self.is_transposed)
        return output if self.bias is None else output + self.bias


# One operator, so that neither autograd nor the compiler keeps the unpacked weight, which would undo the saving.
@torch.library.custom_op("shardwise::quantised_product", mutates_args=())
def _product(
    inputs: Tensor, codes: Tensor, scales: Tensor, shape: list[int], kind: str, block: int, fused: bool, forward: bool
) -> Tensor:
    blocks = Blocks(codes.to(torch.uint8), scales.to(torch.uint8))  # an older FSDP gathers them as floats
    weight = dequantise(blocks, shape, inputs.dtype, FourBit(kind, block), fused)
    return inputs @ (weight.T if forward else weight)


@_product.register_fake
def _(inputs: Tensor, codes: Tensor, scales: Tensor, shape: list[int], *settings: Any) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], shape[0 if settings[-1] else 1])


def _keep_weight(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.settings = *inputs[3:-1], not inputs[-1]


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _product(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 7


_product.register_autograd(_product_backward, setup_context=_keep_weight)


def _levels(form: FourBit, device: torch.device) -> Tensor:
    from bitsandbytes.functional import get_4bit_type

    return get_4bit_type(form.kind, "cpu").to(device)


def _in_rows(values: Tensor, width: int) -> Tensor:
    missing = -len(values) % width
    return (pad(values, (0, missing)) if missing else values).view(-1, width)
