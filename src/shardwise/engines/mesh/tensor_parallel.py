"""Tensor parallelism: the layers by the model's own plan, and the embedding and head by vocabulary.

Between the split blocks each rank has only its shard of the tokens (sequence parallelism; Korthikanti et al., 2022).
A block gathers all tokens, works on its part of each matrix, and the partial results are summed and scattered again.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.functional import embedding, linear

from shardwise.engines.mesh.exchange import GROUPS, all_tokens, own_shard
from shardwise.engines.region import chunk_bounds, local
from shardwise.model.packed import PackedModel


def split_tensors(model: PackedModel, mesh: DeviceMesh) -> None:
    decoder, GROUPS["tensor"] = model.part("decoder"), mesh.get_group()
    # Each style, and the half of an adapter that is cut along with its layer. The other half stays whole.
    styles = {"colwise": (_ColumnLinear, "lora_B"), "rowwise": (_RowLinear, "lora_A")}
    for name, module in list(decoder.named_modules()):
        if (style := model.config.base_model_tp_plan.get(re.sub(r"\.\d+\.", ".*.", name))) not in styles:
            continue
        split, adapter_half = styles[style]
        is_adapted = hasattr(module, "base_layer")
        for path in (f"{name}.base_layer", f"{name}.{adapter_half}.default") if is_adapted else (name,):
            decoder.set_submodule(path, split(decoder.get_submodule(path), mesh))
        if style == "rowwise":  # each block ends in one
            _give_all_tokens(decoder.get_submodule(name.rpartition(".")[0]), mesh.size())
    first_token, _ = chunk_bounds(0, model.architecture.vocab, mesh.size(), mesh.get_local_rank())
    model.set_part("embedding", _SplitEmbedding(model.part("embedding"), mesh, first_token))
    assert model.lm_head
    model.lm_head.weight = _split(model.lm_head.weight, mesh, 0)
    model.lm_head.group, model.lm_head.first_token = mesh.get_group(), first_token
    # The head sums its input's gradient over the ranks itself, so here each only takes its shard of that.
    model.part("norm").register_forward_hook(
        lambda _, __, hidden: DTensor.from_local(hidden[0], mesh, [Shard(0)], run_check=False).full_tensor()[None]
    )
    model.balancing_loss /= mesh.size()  # each rank's routers see a shard, and their gradients are summed
    model.tie()


def sum_partial_gradients(parameters: Iterable[Tensor], mesh: DeviceMesh) -> None:
    """A parameter that is not split has seen only this rank's tokens, heads or columns."""
    for parameter in parameters:
        if not is_split(parameter) and parameter.grad is not None and local(parameter).numel():
            dist.all_reduce(local(parameter.grad), group=mesh.get_group())


def is_split(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor) and "tensor" in (parameter.device_mesh.mesh_dim_names or ())


def _give_all_tokens(block: nn.Module, size: int) -> None:
    def gather(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if args:  # the MLP, to which padding does no harm
            return (_gather(args[0], args[0].shape[1] * size, size), *args[1:]), kwargs
        tokens = kwargs["position_ids"].shape[1]
        return args, kwargs | {"hidden_states": _gather(kwargs["hidden_states"], tokens, size)}

    def scatter(_: nn.Module, args: tuple, output: Any) -> Any:
        return (_scatter(output[0], size), *output[1:]) if isinstance(output, tuple) else _scatter(output, size)

    block.register_forward_pre_hook(gather, with_kwargs=True)
    block.register_forward_hook(scatter)


def _gather(shard: Tensor, tokens: int, size: int) -> Tensor:
    return all_tokens(shard.squeeze(0), tokens, "tensor", size)[None]


def _scatter(partial: Tensor, size: int) -> Tensor:
    return own_shard(partial.squeeze(0), (partial.shape[1] + size - 1) // size, "tensor", size)[None]


class _ColumnLinear(nn.Module):
    """Computes some of the outputs."""

    def __init__(self, whole: nn.Linear, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight: Any = _split(whole.weight, mesh, 0)
        self.bias: Any = None if whole.bias is None else _split(whole.bias, mesh, 0)

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight.to_local(), None if self.bias is None else self.bias.to_local())


class _RowLinear(nn.Module):
    """Takes some of the inputs, and so computes one term of each output."""

    def __init__(self, whole: nn.Linear, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight: Any = _split(whole.weight, mesh, 1)
        self.bias, self.terms = whole.bias, mesh.size()

    def forward(self, inputs: Tensor) -> Tensor:
        # Selective recomputation keeps no batched product, and this one is as large as all ranks' hidden states.
        term = torch.bmm(inputs, self.weight.to_local().T[None])
        return term if self.bias is None else term + self.bias / self.terms


class _SplitEmbedding(nn.Module):
    """Each rank looks up the tokens that it has rows for, and the results are added."""

    def __init__(self, whole: nn.Embedding, mesh: DeviceMesh, first_token: int) -> None:
        super().__init__()
        self.weight: Any = _split(whole.weight, mesh, 0)
        self.size, self.first_token = mesh.size(), first_token
        padding = -1 if whole.padding_idx is None else whole.padding_idx - first_token
        self.padding_row = padding if 0 <= padding < len(local(self.weight)) else None

    def forward(self, tokens: Tensor) -> Tensor:
        weight, rows = self.weight.to_local(), tokens - self.first_token
        here = (rows >= 0) & (rows < len(weight))
        return _scatter(embedding(rows * here, weight, self.padding_row) * here[..., None], self.size)


def _split(weight: Tensor, mesh: DeviceMesh, dim: int) -> nn.Parameter:
    shards = distribute_tensor(weight.detach(), mesh, [Shard(dim)], src_data_rank=None)
    return nn.Parameter(shards, weight.requires_grad)
