"""Attention over packed sequences, plugged into transformers through `AttentionInterface`.

Tensors here are [tokens, heads, head size]. A sequence's queries are its last tokens, so the causal mask is aligned
at the bottom right.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from shardwise.compat import VARLEN_GQA
from shardwise.model.batch import Batch, take_rows
from shardwise.model.cascade_attention import cascade_attention
from shardwise.model.efficient_attention import efficient_attention
from shardwise.spec.tables import ATTENTION_BLOCK, FLASH_HEAD_SIZES

ATTENTION = "shardwise_packed"

# A model hands its own arguments down to attention. These have done their work by then.
_SPENT = {"position_ids", "use_cache", "return_dict", "output_router_logits", "logits_to_keep", "is_causal"}


class Scoring(NamedTuple):
    """How a layer weighs the keys."""

    scale: float
    window: int | None = None
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None  # a score for each head, whose weight goes to no value

    @property
    def is_plain(self) -> bool:
        """Whether fused kernels can do it."""
        return self.softcap is None and self.sinks is None


Kernel = Callable[[Tensor, Tensor, Tensor, Batch, Scoring], Tensor]


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    batch: Batch | None = None,
    kernel: Kernel | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if batch is None or kernel is None:
        raise NotImplementedError("its layers do not pass arguments on to attention")
    for name, given in (("attention_mask", attention_mask), *others.items()):
        if name not in _SPENT and given is not None and given is not False:
            raise NotImplementedError(f"packed attention does not know the argument `{name}`")
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window, dropout, softcap, s_aux)
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    if (narrower := query.shape[-1] - value.shape[-1]) > 0:  # latent attention; fused kernels want one width
        return kernel(query, key, pad(value, (0, narrower)), batch, scoring)[None, ..., :-narrower], None
    return kernel(query, key, value, batch, scoring)[None], None


AttentionInterface.register(ATTENTION, packed_attention)


def kernel_of(fast_paths: Collection[str]) -> Kernel:
    if "flash_attention" in fast_paths or "flash_attention_3" in fast_paths:
        return partial(_where_it_serves, flash_kernel)
    if "efficient_attention" in fast_paths:
        return partial(_where_it_serves, efficient_kernel)
    return cascade_kernel if "cascade_attention" in fast_paths else plain_kernel


def _where_it_serves(
    fused: Kernel, query: Tensor, key: Tensor, value: Tensor, batch: Batch, scoring: Scoring
) -> Tensor:
    serves = scoring.is_plain and not scoring.dropout and query.shape[-1] in FLASH_HEAD_SIZES
    return (fused if serves else plain_kernel)(query, key, value, batch, scoring)


def flash_kernel(query: Tensor, key: Tensor, value: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
    _, longest_query, longest_key, _ = batch.sizes.shape
    output = varlen_attn(
        query.contiguous(),
        _expand_shared(key, batch).contiguous(),
        _expand_shared(value, batch).contiguous(),
        batch.query_bounds,
        batch.key_bounds,
        longest_query,
        longest_key,
        scale=scoring.scale,
        window_size=((scoring.window or 0) - 1, 0),  # tokens to the left, not counting the query's own
        **VARLEN_GQA,
    )
    assert isinstance(output, Tensor)
    return output


def efficient_kernel(query: Tensor, key: Tensor, value: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
    count, longest_query, longest_key, _ = batch.sizes.shape
    key, value = _expand_shared(key, batch), _expand_shared(value, batch)
    queries, keys, settings = batch.query_bounds, batch.key_bounds, (scoring.window, scoring.scale)
    if not scoring.window or batch.key_rows is None:
        return efficient_attention(query, key, value, queries, keys, longest_query, longest_key, *settings)[0]
    # Its backward pass misplaces the window where there are more keys than queries, so shared tokens ask again.
    query, rows = _expand_shared(query, batch), torch.arange(count, device=query.device)
    output, _ = efficient_attention(query, key, value, keys, keys, longest_key, longest_key, *settings)
    return output[rows + (keys - queries)[torch.bucketize(rows, queries, right=True)]]


def cascade_kernel(query: Tensor, key: Tensor, value: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
    if not scoring.is_plain or scoring.dropout or scoring.window or query.shape[-1] != value.shape[-1]:
        return plain_kernel(query, key, value, batch, scoring)
    inputs = query.contiguous(), key.contiguous(), value.contiguous()
    return cascade_attention(*inputs, batch.query_bounds, batch.key_bounds, scoring.scale)[0]


def plain_kernel(query: Tensor, key: Tensor, value: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
    key, value = _expand_shared(key, batch), _expand_shared(value, batch)
    if torch.compiler.is_compiling():
        assert scoring.is_plain and not scoring.dropout, "the backward pass would draw other masks"
        return _plain_attention(query, key, value, batch.query_bounds, batch.key_bounds, scoring.window, scoring.scale)
    return _each_sequence(query, key, value, batch.query_lengths, batch.key_lengths, scoring, torch.is_grad_enabled())


def _each_sequence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: list[int],
    key_lengths: list[int],
    scoring: Scoring,
    recomputes: bool = False,
) -> Tensor:
    # The only CUDA kernel that takes fp32 or a mask wants as many key heads as query heads.
    if query.is_cuda and scoring.is_plain:
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    # A window's masks grow with the length. Other masks, and scores, grow with its square, and so are not kept.
    recomputes &= not (scoring.is_plain and scoring.window)
    outputs = []
    for q, k, v in zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
        if scoring.is_plain and (len(q) <= ATTENTION_BLOCK or _is_causal(len(q), len(k), scoring.window)):
            outputs.append(_attend(q, k, v, scoring))
            continue
        # The last block sees the most keys. It goes first, so that the others fit in the memory that it frees.
        end, blocks = len(k), []
        for block in reversed(q.split(ATTENTION_BLOCK)):
            start = end - len(block)
            seen = slice(max(0, start - scoring.window + 1) if scoring.window else 0, end)
            inputs, end = (block, k[seen], v[seen], scoring), start
            blocks.append(checkpoint(_attend, *inputs, use_reentrant=False) if recomputes else _attend(*inputs))
        outputs += reversed(blocks)
    return torch.cat(outputs)


def _attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    sizes = len(query), len(key), scoring.window
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    if scoring.is_plain:
        mask = None if _is_causal(*sizes) else _mask(*sizes, query.device)
        options: Any = {"is_causal": mask is None, "scale": scoring.scale, "enable_gqa": not query.is_cuda}
        output = scaled_dot_product_attention(query[None], key[None], value[None], mask, scoring.dropout, **options)
        return output.squeeze(0).transpose(0, 1)

    heads, queries, width = query.shape
    scores = (query.reshape(len(key), -1, width) @ key.mT).view(heads, queries, -1).float() * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores.masked_fill(~_mask(*sizes, query.device), -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.float().view(heads, 1, 1).expand(heads, queries, 1)], dim=-1)
    weights = torch.dropout(scores.softmax(-1)[..., : sizes[1]].to(value.dtype), scoring.dropout, train=True)
    return (weights.reshape(len(key), -1, sizes[1]) @ value).view(heads, queries, -1).transpose(0, 1)


# The loop differs from one micro-batch to the next, so the compiler sees it as one operator, like FlashAttention.
@torch.library.custom_op("shardwise::plain_attention", mutates_args=())
def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Tensor, keys: Tensor, window: int | None, scale: float
) -> Tensor:
    lengths = queries.diff().tolist(), keys.diff().tolist()
    return _each_sequence(query, key, value, *lengths, Scoring(scale, window)).contiguous()


@torch.library.custom_op("shardwise::plain_attention_backward", mutates_args=())
def _plain_gradients(grad: Tensor, inputs: list[Tensor], window: int | None, scale: float) -> list[Tensor]:
    queries, keys = (bounds.diff().tolist() for bounds in inputs[3:])
    scoring = Scoring(scale, window)
    pull_back = torch.func.vjp(lambda q, k, v: _each_sequence(q, k, v, queries, keys, scoring), *inputs[:3])[1]
    return [gradient.contiguous() for gradient in pull_back(grad)]


def _keep_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


_plain_attention.register_fake(lambda query, *_: query.new_empty(query.shape))
_plain_gradients.register_fake(lambda grad, inputs, *_: [tensor.new_empty(tensor.shape) for tensor in inputs[:3]])
_plain_attention.register_autograd(
    lambda ctx, grad: (*_plain_gradients(grad, list(ctx.saved_tensors), *ctx.settings), *[None] * 4),
    setup_context=_keep_inputs,
)


def _expand_shared(tensor: Tensor, batch: Batch) -> Tensor:
    return tensor if batch.key_rows is None else take_rows(tensor, batch.key_rows)


def _is_causal(queries: int, keys: int, window: int | None) -> bool:
    """Whether the ordinary causal mask is right."""
    return queries == keys and (window is None or keys <= window)


def _mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return visible if window is None else visible.triu_(keys - queries - window + 1)
