"""Causal attention over packed sequences on a CPU, with no mask and no copy of a shared prefix.

The rows of a micro-batch walk a tree of prefixes depth first, so those that see a key are the key's own and an unbroken
run after it. Each span of keys therefore takes one causal call, for all its queries at once, and a query's results
for several spans are merged by their log-sums.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.private import cpu_attention_backward, cpu_attention_forward

# The kernel computes all of a short square, though half is masked. Cuts spare some of that, and each costs a merge.
_SPAN_ROWS, _MOST_PARTS = 128, 4
_VECTOR_ROWS = 32  # its softmax is slow for keys that do not fill a vector


class Span(NamedTuple):
    """The keys in rows `start:stop` are seen by the queries in rows `start:end`, causally."""

    start: int
    stop: int
    end: int


def spans_of(query_lengths: list[int], key_lengths: list[int]) -> list[Span]:
    spans, row = [], 0
    path: list[range] = []  # the rows of the latest sequence
    for queries, keys in (*zip(query_lengths, key_lengths, strict=True), (0, 0)):
        unshared = sum(map(len, path)) - (keys - queries)
        while unshared:
            rows = path.pop()
            kept, left = rows[:-unshared], rows[-unshared:]
            spans += [Span(start, stop, row) for start, stop in pairwise(_cuts(left, row))]
            path += [kept] * bool(kept)
            unshared -= len(left)
        path.append(range(row, row := row + queries))
    return sorted(spans, reverse=True)  # so that each query meets its own span first


def _cuts(keys: range, end: int) -> list[int]:
    """Fewer for keys that many later rows see, since a cut spares nothing there."""
    own_share = len(keys) / (end - keys.start)
    parts = min(math.ceil(own_share * len(keys) / _SPAN_ROWS), _MOST_PARTS)
    return [*keys[:: _VECTOR_ROWS * math.ceil(len(keys) / parts / _VECTOR_ROWS)], keys.stop]


@torch.library.custom_op("shardwise::cascade_attention", mutates_args=())
def cascade_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Tensor, keys: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sums for its backward pass. `queries` and `keys` are the sequences' bounds."""
    output = query.new_empty(query.shape, dtype=torch.float32)
    log_sums = output.new_empty(query.shape[:2])
    for start, stop, end in spans_of(queries.diff().tolist(), keys.diff().tolist()):
        inputs = (each.transpose(0, 1)[None] for each in (query[start:end], key[start:stop], value[start:stop]))
        part, sums = (each[0].transpose(0, 1) for each in cpu_attention_forward(list(inputs), scale))
        own, later = stop - start, slice(stop, end)
        output[start:stop], log_sums[start:stop] = part[:own], sums[:own]
        if stop < end:
            output[later].lerp_(part[own:].float(), (sums[own:] - log_sums[later]).sigmoid()[..., None])
            log_sums[later] = torch.logaddexp(log_sums[later], sums[own:])
    return output.to(query.dtype), log_sums


@torch.library.custom_op("shardwise::cascade_gradients", mutates_args=())
def _gradients(grad: Tensor, saved: list[Tensor], scale: float) -> list[Tensor]:
    query, key, value, queries, keys, output, log_sums = saved
    query_grad = query.new_zeros(query.shape, dtype=torch.float32)
    key_grad, value_grad = key.new_empty(key.shape), value.new_empty(value.shape)
    key_heads = key.shape[1]

    def by_key_head(rows: Tensor) -> Tensor:
        return rows.unflatten(1, (key_heads, -1)).movedim(0, 2)

    # The kernel gives a thread to each key head. With a view of it for each query head, more threads have work.
    key, value = (by_key_head(each).expand(-1, query.shape[1] // key_heads, -1, -1) for each in (key, value))
    by_query = [by_key_head(each) for each in (grad.contiguous(), query, output, log_sums, query_grad)]
    for start, stop, end in spans_of(queries.diff().tolist(), keys.diff().tolist()):
        upstream, asking, *results, total = (each[:, :, start:end] for each in by_query)
        inputs = [asking, key[:, :, start:stop], value[:, :, start:stop]]
        of_query, *others = cpu_attention_backward(upstream, results, inputs, scale)
        total.add_(of_query)
        key_grad[start:stop], value_grad[start:stop] = (each.sum(1).transpose(0, 1) for each in others)
    return [query_grad.to(query.dtype), key_grad, value_grad]


def _keep(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.scale = inputs[5]


cascade_attention.register_fake(
    lambda query, *_: (query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32))
)
_gradients.register_fake(lambda grad, saved, _: [tensor.new_empty(tensor.shape) for tensor in saved[:3]])
cascade_attention.register_autograd(
    lambda ctx, grad, _: (*_gradients(grad, list(ctx.saved_tensors), ctx.scale), *[None] * 3), setup_context=_keep
)
