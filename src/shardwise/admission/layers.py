"""One layer's part of an `Architecture`."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardwise.admission import kept
from shardwise.admission.parts import blocks_of, unnumbered
from shardwise.admission.twin import Twin
from shardwise.admission.watch import Behaviour, Call
from shardwise.model.stock import text_config
from shardwise.spec.architecture import Block, Layer, ModulePaths, Projection

# transformers' tensor-parallel styles: which side of a matrix is split, and whether the ranks then gather.
STYLES: dict[str, tuple[Any, bool]] = {
    "colwise": ("outputs", False),
    "rowwise": ("inputs", False),
    "colwise_gather_output": ("outputs", True),
    "rowwise_split_input": ("inputs", True),
    # These only sum gradients over the ranks, which is done for all that is not split.
    "replicated_with_grad_allreduce": (None, False),
    "mla_kv_a_proj": (None, False),
}

_ACTIVE_EXPERTS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def describe_layer(
    stock: PreTrainedModel, paths: ModulePaths, number: int, twin: Twin | None, seen: Behaviour | None, alike: int
) -> Layer:
    """`alike` is the number of the twin's layer that stands for this one."""
    layer, text = stock.get_submodule(f"{paths.layers}.{number}"), text_config(stock.config)
    own = _Seen(layer, f"{paths.layers}.{alike}.", twin, seen)
    hidden, blocks = (
        _setting(text, number, "hidden_size") or stock.get_input_embeddings().weight.shape[1],
        blocks_of(layer),
    )
    roles = {name: own.role(name, block) for name, block in blocks.items()}

    stacks = {name: value for name, value in layer.named_parameters() if _is_stack(layer, name, value, roles)}
    experts = max(map(len, stacks.values()), default=0)
    plan = tensor_plan(stock, paths)
    projections = [_projection(path, layer, roles, plan, own) for path in own.linear_layers()]
    projections = [each for each in projections if not (experts and _is_router(each, projections, experts))]
    last = {each.path.rpartition(".")[0]: each for each in projections}.values()
    projections = [replace(each, ends_block=each in last and each.outputs == hidden) for each in projections]

    norms = [(name, each) for name, each in layer.named_modules() if "Norm" in type(each).__name__]
    mixers = tuple(name for name, role in roles.items() if role == "mixer")
    mlp = [each for each in projections if each.block == "mlp"]
    is_gated = sum(each.outputs for each in mlp if not each.ends_block) > sum(
        each.inputs for each in mlp if each.ends_block
    )
    described = Layer(
        hidden=hidden,
        shapes={name: tuple(value.shape) or (1,) for name, value in layer.named_parameters()},
        projections=tuple(projections),
        frozen=tuple(name for name, _ in layer.named_parameters() if not own.learns(name)),
        norms=sum(name in blocks and own.has_run(name) for name, _ in norms),
        qk_norm=any(roles.get(name.partition(".")[0]) == "attention" for name, _ in norms),
        mlp_tensors=kept.mlp_tensors((blocks[name] for name in blocks if roles[name] == "mlp"), is_gated),
        experts=experts,
        active_experts=experts and _active_experts(layer, text, experts),
        expert_matrices=tuple(_expert_matrix(layer, name, value) for name, value in stacks.items()),
        mixers=mixers,
        mixer_bytes={
            size: sum(kept.mixer_bytes(blocks[name], hidden, size) for name in mixers) for size in (2, 4) if mixers
        },
        irregular=tuple(name for name in blocks if own.is_irregular(name)),
    )
    attention = next((name for name, role in roles.items() if role == "attention"), None)
    return (
        _with_attention(described, blocks[attention], own.attention(attention), text, number)
        if attention
        else described
    )


def tensor_plan(stock: PreTrainedModel, paths: ModulePaths) -> dict[str, str]:
    """The model's own style for each of a layer's modules, by their paths within it."""
    plan = text_config(stock.config).base_model_tp_plan or {}
    prefix = f"{paths.layers.removeprefix(f'{paths.decoder}.')}.*."
    return {key.removeprefix(prefix): style for key, style in plan.items() if key.startswith(prefix)}


class _Seen:
    """What the twin's layer did, asked by paths within the real one."""

    def __init__(self, layer: nn.Module, prefix: str, twin: Twin | None, seen: Behaviour | None) -> None:
        self._layer, self._prefix, self._twin, self._seen = layer, prefix, twin, seen or Behaviour()
        self._order = list(dict.fromkeys(self._own(self._seen.calls)))

    def has_run(self, path: str) -> bool:
        return not self._twin or unnumbered(path) in self._order

    def learns(self, parameter: str) -> bool:
        return not self._twin or unnumbered(parameter) in self._own(self._seen.learning)

    def is_reached_into(self, path: str) -> bool:
        return unnumbered(path) in self._own(self._seen.reached_into)

    def is_irregular(self, block: str) -> bool:
        inside = self._own(self._seen.reached_into | self._seen.occasional)
        return self.has_run(block) and any(path.startswith(f"{unnumbered(block)}.") for path in inside)

    def attention(self, block: str) -> Call | None:
        calls = self._seen.attention.items()
        return next((call for path, call in calls if f"{path}.".startswith(f"{self._prefix}{block}.")), None)

    def role(self, name: str, block: nn.Module) -> Block:
        if self.attention(name):
            return "attention"
        # Where the model fails without its mask, only its first attention has been seen.
        known = {type(self._twin.stock.get_submodule(path)) for path in self._seen.attention if self._twin}
        is_named_so = type(block) in known if known else "Attention" in type(block).__name__
        if self._twin and self._prefix + name not in self._seen.mixing:
            return "mlp"
        return "attention" if is_named_so else "mlp" if not self._twin else "mixer"

    def linear_layers(self) -> list[str]:
        """In the order in which they run."""
        found = [path for path, module in self._layer.named_modules() if isinstance(module, nn.Linear | Conv1D)]
        if not (twin := self._twin):
            return found
        modules = ((path, module) for path, module in twin.stock.named_modules() if path.startswith(self._prefix))
        linear = self._own([path for path, module in modules if self._seen.is_linear(path, module)])
        found = [path for path in found if unnumbered(path) in linear and self.learns(f"{path}.weight")]
        return sorted(found, key=lambda path: (re.findall(r"\.\d+", path), self._order.index(unnumbered(path))))

    def _own(self, paths: Any) -> list[str]:
        return [unnumbered(path.removeprefix(self._prefix)) for path in paths if path.startswith(self._prefix)]


def _projection(path: str, layer: nn.Module, roles: dict[str, Block], plan: dict[str, str], own: _Seen) -> Projection:
    module: Any = layer.get_submodule(path)
    is_transposed = isinstance(module, Conv1D)
    inputs, outputs = module.weight.shape if is_transposed else module.weight.shape[::-1]
    split, is_gathered = STYLES.get(plan.get(path, ""), (None, False))
    block, is_read_directly = _role_of(path, roles), own.is_reached_into(path)
    return Projection(
        *(path, block, inputs, outputs),
        is_adaptable=not (block == "mixer" and is_read_directly),  # by a GPU's fused kernel, past any adapter
        is_transposed=is_transposed,
        is_quantisable=not is_read_directly,
        split=split,
        is_gathered=is_gathered,
    )


def _is_router(projection: Projection, others: list[Projection], experts: int) -> bool:
    """Or a shared expert's gate. An MLP may happen to be as wide as the experts are many."""
    owner = projection.path.rpartition(".")[0]
    siblings = [each for each in others if each is not projection and each.path.rpartition(".")[0] == owner]
    feeds_one = projection.outputs != projection.inputs and any(each.inputs == projection.outputs for each in siblings)
    return projection.block == "mlp" and projection.outputs in (1, experts) and not feeds_one


def _role_of(path: str, roles: dict[str, Block]) -> Block:
    return next((role for name, role in roles.items() if f"{path}.".startswith(f"{name}.")), "mlp")


def _is_stack(layer: nn.Module, name: str, value: Tensor, roles: dict[str, Block]) -> bool:
    """Of one matrix for each expert."""
    is_convolution = isinstance(layer.get_submodule(name.rpartition(".")[0]), nn.Conv1d)
    return value.ndim == 3 and min(value.shape[1:]) > 1 and not is_convolution and _role_of(name, roles) == "mlp"


def _expert_matrix(layer: nn.Module, name: str, stack: Tensor) -> Projection:
    is_transposed = getattr(layer.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
    inputs, outputs = stack.shape[1:] if is_transposed else stack.shape[:0:-1]
    return Projection(name, "mlp", inputs, outputs, is_transposed=is_transposed)


def _active_experts(layer: nn.Module, text: Any, experts: int) -> int:
    found = (getattr(owner, key, None) for owner in (*layer.modules(), text) for key in _ACTIVE_EXPERTS)
    return next((count for count in found if type(count) is int and 0 < count <= experts), experts)


def _with_attention(layer: Layer, module: nn.Module, call: Call | None, text: Any, number: int) -> Layer:
    """The twin's heads are as large as the real ones, but fewer."""
    heads = _setting(text, number, "num_attention_heads") or 1
    if not call:
        return replace(layer, heads=heads, kv_heads=heads, head_dim=layer.hidden // heads)
    query, _, value = call.args
    if ends := [each for each in layer.projections if each.block == "attention" and each.ends_block]:
        heads = ends[0].inputs // value.shape[-1] or heads
    window = getattr(module, "sliding_window", None) or _setting(text, number, "sliding_window")
    return replace(
        layer,
        heads=heads,
        kv_heads=max(1, heads // (getattr(module, "num_key_value_groups", None) or 1)),
        head_dim=query.shape[-1],
        window=window if call.options.get("sliding_window") else None,
        has_cap_or_sinks=any(call.options.get(name) is not None for name in ("softcap", "s_aux")),
    )


def _setting(text: Any, number: int, name: str) -> int | None:
    """A config may have one for each layer."""
    with suppress(Exception):
        text = text.per_layer_config[number]
    value = getattr(text, name, None)
    return value if type(value) is int else None
