"""Gradient checkpointing. `selective` keeps attention's output and every other product of a projection."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts, noop_context_fn

from shardwise.compat import is_compiling
from shardwise.model.blueprint import Blueprint
from shardwise.model.mixers import current_batch, mixing
from shardwise.model.offload import offload_inputs
from shardwise.model.packed import PackedModel
from shardwise.model.tiles import run_in_tiles

_PRODUCTS = ("mm", "addmm", "_linear_pointwise", "quantised_product")

_current_pass: ContextVar["_Pass | None"] = ContextVar("pass", default=None)


def enable_recomputation(model: PackedModel, blueprint: Blueprint) -> None:
    """After the layers have been split, and before attention is spread over ranks."""
    layout, method, decoder = blueprint.layout, blueprint.config.method, model.part("decoder")
    if not layout.recomputes:
        return
    options: dict[str, Any] = {"use_reentrant": False}
    if layout.checkpointing == "selective":
        options["context_fn"] = partial(_contexts, method.rank if method.adapters else 0)
        model.kernel = partial(_keeping, model.kernel)
        for path, layer in model.architecture.named_layers().items():
            for projection in layer.kept_projections(layout.tensor):
                module: Any = model.stock.get_submodule(f"{path}.{projection.path}")
                base = getattr(module, "base_layer", module)  # an adapter's products are nearly free to repeat
                base.__class__ = _keeping_class(base.__class__)
    if model.architecture.has_mixers:
        options["context_fn"] = partial(_with_this_batch, options.get("context_fn", noop_context_fn))
    decoder.activation_checkpointing_enable(options)
    decoder.disable_input_require_grads()  # only reentrant checkpointing needs it
    if layout.offload_activations and "offload_activations" in blueprint.fast_paths:
        offload_inputs(model, model.own_layers().values())
    for path, layer in model.architecture.named_layers().items() if layout.mlp_tiles > 1 else ():
        for block in layer.tiled_blocks:
            run_in_tiles(model.stock.get_submodule(f"{path}.{block}"), layout.mlp_tiles)


def _with_this_batch(contexts: Callable[[], Any]) -> Any:
    """In a pipeline, other micro-batches begin before this one is recomputed."""
    (forward, recompute), batch = contexts(), current_batch.get()

    @contextmanager
    def both() -> Iterator[None]:
        with recompute, mixing(batch):
            yield

    return forward, both()


def _contexts(adapter_rank: int) -> Any:
    if is_compiling():
        return create_selective_checkpoint_contexts(_policy(adapter_rank))
    # torch's own send every operator through Python, and fail where ZeRO-3's gathers differ between the passes.
    kept: deque[Any] = deque()
    return _in_pass(_Pass(kept, replays=False)), _in_pass(_Pass(kept, replays=True))


def _policy(adapter_rank: int) -> Callable[..., CheckpointPolicy]:
    """The compiler shows operators and not their modules, so here the products are counted."""
    products = {False: 0, True: 0}

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_kept = _is_attention(op)
        if _name(op) == "quantised_product" or (_name(op) in _PRODUCTS and adapter_rank not in args[-1].shape):
            products[context.is_recompute] += 1
            is_kept = products[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return policy


@contextmanager
def _in_pass(current: "_Pass") -> Iterator[None]:
    token = _current_pass.set(current)
    try:
        yield
    finally:
        _current_pass.reset(token)


def _keeping(function: Callable[..., Any], *args: Any) -> Any:
    if torch.compiler.is_compiling() or not (current := _current_pass.get()):
        return function(*args)
    with current:
        return function(*args)


@cache
def _keeping_class(linear: Any) -> type:
    """A class, since the compiler would make a graph for each instance that has a `forward` of its own."""

    class Keeping(linear):
        def forward(self, inputs: Any) -> Any:
            return _keeping(super().forward, inputs)

    return Keeping


class _Pass(TorchDispatchMode):
    """Notes the results of products and of attention, or gives them back. Autograd still sees each operator."""

    def __init__(self, kept: deque[Any], replays: bool) -> None:
        super().__init__()
        self._kept, self._replays = kept, replays

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not self._replays and _name(op).endswith("_"):
            self._protect(args[0])
        if _name(op) not in _PRODUCTS and not _is_attention(op):
            return op(*args, **kwargs or {})
        if self._replays:
            return self._kept.popleft()
        result = op(*args, **kwargs or {})
        # Copies of the handles only: the originals are about to be tied to this pass's graph.
        self._kept.append(tuple(map(_alias, result)) if isinstance(result, tuple) else _alias(result))
        return result

    def _protect(self, changing: Any) -> None:
        """ZeRO-3 adds a layer's bias to the product in place, and the replay must not find it there already."""
        latest = self._kept[-1] if self._kept else None
        if type(changing) is type(latest) is torch.Tensor and latest.data_ptr() == changing.data_ptr():
            self._kept[-1] = latest.clone()


def _name(op: Any) -> str:
    return op.__name__.partition(".")[0]


def _is_attention(op: Any) -> bool:
    words = ("scaled_dot_product", "varlen_attn", "plain_attention", "efficient_attention", "cascade_attention")
    return any(word in op.__name__ for word in words)


def _alias(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value
