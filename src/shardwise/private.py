"""The names that torch and Accelerate do not make public. tests/engines/test_upstream.py fails when they change."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.distributed.distributed_c10d import _world
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

# The documented way to intercept operations, though it lives in a private module.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

CompileError = (TorchDynamoException, FailOnRecompileLimitHit)

_CAUSAL_FROM_BOTTOM_RIGHT = 2
_INDUCTOR_OPTIONS = {
    "emulate_precision_casts": True,  # large keys, as Qwen2.5 has, would magnify another rounding beyond the check
    "fallback_random": True,  # dropout draws eager's masks, so the two can be compared
    "triton.mix_order_reduction": False,  # it needs another graph at each of three numbers of tokens
}


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The public way to oneDNN's fp32 kernels copies every operand into and out of an opaque layout."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def efficient_attention_forward(
    inputs: Sequence[Tensor], bounds: Sequence[Tensor], longest: Sequence[int], window: int | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The output and its log-sums. Each sequence is of queries, then keys, and `inputs` end with values.

    The public way to this kernel takes neither a window, nor sequences whose queries are their last few tokens.
    """
    return torch.ops.aten._efficient_attention_forward(
        *inputs, None, *bounds, *longest, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True, scale=scale, window_size=window
    )[:2]


def efficient_attention_backward(
    grad: Tensor,
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    bounds: Sequence[Tensor],
    longest: Sequence[int],
    window: int | None,
    scale: float,
) -> tuple[Tensor, ...]:
    """The gradients of `inputs`, from the `results` and the arguments of the forward pass."""
    (output, log_sums), no_seed = results, torch.zeros((), dtype=torch.int64)
    settings = 0.0, no_seed, no_seed, _CAUSAL_FROM_BOTTOM_RIGHT, False
    return torch.ops.aten._efficient_attention_backward(
        grad, *inputs, None, output, *bounds, *longest, log_sums, *settings, scale=scale, window_size=window
    )[:3]


def cpu_attention_forward(inputs: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor]:
    """Causal from the top left. The public way to this kernel does not give the log-sums."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, True, scale=scale)


def cpu_attention_backward(
    grad: Tensor, results: Sequence[Tensor], inputs: Sequence[Tensor], scale: float
) -> tuple[Tensor, ...]:
    """The gradients of `inputs`. The `results` may be of attention to more keys than these."""
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(grad, *inputs, *results, 0.0, True, scale=scale)


def start_compiler() -> None:
    torch.compiler.reset()
    # Stock attention sets and resets a context variable, which Dynamo would refuse under checkpointing.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    torch._dynamo.config.optimize_ddp = False  # it cuts a graph at each of DDP's buckets, and ours are small already
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # advice to whoever writes a policy


def compile_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """To one graph or an error, never to pieces."""
    return torch.compile(function, fullgraph=True, dynamic=False, options=dict(_INDUCTOR_OPTIONS))


def let_vary(tensors: Iterable[Tensor | None], *dims: int) -> None:
    """`dynamic=True` would tie sizes that happen to be equal at first, such as 4,096 tokens and a width of 4,096."""
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, list(dims))


def collectives_begun() -> int:
    """By this rank, in all its groups. Nothing public tells a rank that waits from the one that it waits for."""
    count = 0
    for group in process_groups():
        with suppress(RuntimeError):  # a backend that does not count
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count


def finish_backward(root: Any) -> None:
    """Reduces the gradients that were held back, without another backward pass. torch's own pipelining calls it too."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def process_groups() -> list[dist.ProcessGroup]:
    """Oldest first. Nothing public lists the groups that an engine has made."""
    return list(_world.pg_map)


def forget_layout() -> None:
    """Accelerate keeps its first strategy for good, and DTensor would answer with an equal mesh of a past run."""
    AcceleratorState._reset_state(reset_partial_state=True)
    _clear_sharding_prop_cache()


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    """The public way, `state_dict`, would run the engines' hooks."""
    return module._non_persistent_buffers_set


@contextmanager
def parameter_reads(module: torch.nn.Module, note: Callable[[], None]) -> Iterator[None]:
    """Calls `note` whenever one of the module's own parameters is looked up. No hook tells of that."""

    class Noting(dict):
        def __getitem__(self, name: str) -> Any:
            note()
            return super().__getitem__(name)

    own, module._parameters = module._parameters, Noting(module._parameters)
    try:
        yield
    finally:
        module._parameters = own


def times_changed(tensor: Tensor) -> int:
    """In place, even by a factor of 1."""
    return tensor._version
