"""The collectives inside a layer, as one operator: the compiler then calls the same code as an eager run.

Each turns a rank's shard of the tokens into all of them, or back, and the way back is its gradient. Shards are
equally long, so the last ones end in padding. Tokens are the first dimension.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.compat import all_gather_single, reduce_scatter_single

# An operator cannot take a process group, so it takes an axis: `tensor` or `context`.
GROUPS: dict[str, Any] = {}

_is_alone = False


@contextmanager
def alone() -> Iterator[None]:
    """Each rank makes do with its own values, so that a layer can be tried without the others."""
    global _is_alone
    _is_alone = True
    try:
        yield
    finally:
        _is_alone = False


@torch.library.custom_op("shardwise::all_tokens", mutates_args=())
def all_tokens(shard: Tensor, tokens: int, axis: str, size: int) -> Tensor:
    """Tensor parallelism gathers [shard, width]. Context parallelism trades [shard, rank, ...] for its heads."""
    sent = (shard if axis == "tensor" else shard.transpose(0, 1).flatten(0, 1)).contiguous()
    whole = sent.new_empty(size * len(shard), *sent.shape[1:])
    if _is_alone:
        whole.view(-1, *sent.shape).copy_(sent)
    else:
        (all_gather_single if axis == "tensor" else dist.all_to_all_single)(whole, sent, group=GROUPS[axis])
    return whole[:tokens]


@torch.library.custom_op("shardwise::own_shard", mutates_args=())
def own_shard(whole: Tensor, length: int, axis: str, size: int) -> Tensor:
    """Tensor parallelism sums the ranks' terms. Context parallelism gets each rank's heads back."""
    missing = size * length - len(whole)
    sent = torch.cat([whole, whole.new_zeros(missing, *whole.shape[1:])]) if missing else whole.contiguous()
    received = torch.empty_like(sent[:length] if axis == "tensor" else sent)
    if _is_alone:
        received.copy_(sent[: len(received)])
    else:
        (reduce_scatter_single if axis == "tensor" else dist.all_to_all_single)(received, sent, group=GROUPS[axis])
    return received if axis == "tensor" else received.unflatten(0, (size, length)).transpose(0, 1).contiguous()


@all_tokens.register_fake
def _(shard: Tensor, tokens: int, axis: str, size: int) -> Tensor:
    return shard.new_empty(tokens, *shard.shape[1 if axis == "tensor" else 2 :])


@own_shard.register_fake
def _(whole: Tensor, length: int, axis: str, size: int) -> Tensor:
    return whole.new_empty(length, *([] if axis == "tensor" else [size]), *whole.shape[1:])


def _note_way_back(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.way_back = inputs[0].shape[0], *inputs[2:]


all_tokens.register_autograd(
    lambda ctx, grad: (own_shard(grad, *ctx.way_back), None, None, None), setup_context=_note_way_back
)
own_shard.register_autograd(
    lambda ctx, grad: (all_tokens(grad, *ctx.way_back), None, None, None), setup_context=_note_way_back
)
