"""Tensor parallelism: the layers by the model's own plan, and the embedding and head by vocabulary.

Between the split blocks each rank has only its shard of the tokens (sequence parallelism; Korthikanti et al., 2022).
A block gathers all tokens, works on its part of each matrix, and the partial results are summed and scattered again.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.functional import embedding, linear

from shardwise.engines.mesh.exchange import GROUPS, all_tokens, own_shard
from shardwise.engines.region import local
from shardwise.model.batch import own_part
from shardwise.model.packed import PackedModel
from shardwise.spec.layout import chunk_bounds


def split_tensors(model: PackedModel, mesh: DeviceMesh) -> None:
    stock, GROUPS["tensor"], size, rank = model.stock, mesh.get_group(), mesh.size(), mesh.get_local_rank()
    # Each split, and the half of an adapter that is cut along with its layer. The other half stays whole.
    splits = {"outputs": (_ColumnLinear, "lora_B"), "inputs": (_RowLinear, "lora_A")}
    for name, projection in model.architecture.projections.items():
        if not projection.split:
            continue
        split, adapter_half = splits[projection.split]
        is_adapted = hasattr(stock.get_submodule(name), "base_layer")
        for path in (f"{name}.base_layer", f"{name}.{adapter_half}.default") if is_adapted else (name,):
            stock.set_submodule(path, split(stock.get_submodule(path), mesh))
        module = stock.get_submodule(name)
        if projection.split == "inputs":  # each block ends in one
            _give_all_tokens(stock.get_submodule(name.rpartition(".")[0]), size, projection.block == "attention")
        if projection.is_gathered and projection.split == "inputs":
            module.register_forward_pre_hook(lambda _, args: args[0].chunk(size, -1)[rank])
        elif projection.is_gathered:
            module.register_forward_hook(lambda _, __, output: _all_columns(output, size))
    _split_embedding(model.part("embedding"), mesh)
    head = model.lm_head
    assert head
    head.weight, head.bias = _split(head.weight, mesh, 0), None if head.bias is None else _split(head.bias, mesh, 0)
    head.group, head.first_token = mesh.get_group(), chunk_bounds(0, model.architecture.vocab, size, rank)[0]
    # The head sums its input's gradient over the ranks itself, so here each only takes its shard of that.
    model.part("norm").register_forward_hook(
        lambda _, __, hidden: DTensor.from_local(hidden[0], mesh, [Shard(0)], run_check=False).full_tensor()[None]
    )
    model.balancing_loss /= size  # each rank's routers see a shard, and their gradients are summed
    model.tie()


def sum_partial_gradients(parameters: Iterable[Tensor], mesh: DeviceMesh) -> None:
    """A parameter that is not split has seen only this rank's tokens, heads or columns."""
    for parameter in parameters:
        if not is_split(parameter) and parameter.grad is not None and local(parameter).numel():
            dist.all_reduce(local(parameter.grad), group=mesh.get_group())


def is_split(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor) and "tensor" in (parameter.device_mesh.mesh_dim_names or ())


def _give_all_tokens(block: nn.Module, size: int, is_attention: bool) -> None:
    def gather(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        shard = args[0] if args else kwargs["hidden_states"]
        # Padding does an MLP no harm.
        whole = _gather(shard, kwargs["batch"].positions.shape[1] if is_attention else shard.shape[-2] * size, size)
        return ((whole, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": whole})

    def scatter(_: nn.Module, args: tuple, output: Any) -> Any:
        return (_scatter(output[0], size), *output[1:]) if isinstance(output, tuple) else _scatter(output, size)

    block.register_forward_pre_hook(gather, with_kwargs=True)
    block.register_forward_hook(scatter)


def _gather(shard: Tensor, tokens: int, size: int) -> Tensor:
    """Of [1, tokens, width], or of [tokens, width] as a mixture's shared expert may get it."""
    return all_tokens(shard.flatten(0, -2), tokens, "tensor", size).view(*shard.shape[:-2], tokens, -1)


def _scatter(partial: Tensor, size: int) -> Tensor:
    length = (partial.shape[-2] + size - 1) // size
    return own_shard(partial.flatten(0, -2), length, "tensor", size).view(*partial.shape[:-2], length, -1)


def _all_columns(part: Tensor, size: int) -> Tensor:
    """For a fused projection, or a norm over all heads. Each rank then has one term of the gradient of the whole."""
    return all_tokens(part.movedim(-1, 0), size * part.shape[-1], "tensor", size).movedim(0, -1).contiguous()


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
        term = torch.bmm(inputs.flatten(0, -2)[None], self.weight.to_local().T[None]).view(*inputs.shape[:-1], -1)
        return term if self.bias is None else term + self.bias / self.terms


def _split_embedding(table: Any, mesh: DeviceMesh) -> None:
    """The stock class stays in front, since it may scale what it looks up."""
    table.first_token = chunk_bounds(0, table.num_embeddings, mesh.size(), mesh.get_local_rank())[0]
    table.weight, table.size = _split(table.weight, mesh, 0), mesh.size()
    stock = type(table)
    table.__class__ = _SplitEmbedding if stock is nn.Embedding else type(stock.__name__, (stock, _SplitEmbedding), {})


class _SplitEmbedding(nn.Embedding):
    """Each rank looks up the tokens that it has rows for, and the results are added."""

    first_token: int
    size: int

    def forward(self, tokens: Tensor) -> Tensor:
        weight, rows = own_part(self.weight), tokens - self.first_token
        padding = -1 if self.padding_idx is None else self.padding_idx - self.first_token
        here = (rows >= 0) & (rows < len(weight))
        found = embedding(rows * here, weight, padding if 0 <= padding < len(weight) else None)
        return _scatter(found * here[..., None], self.size)


def _split(weight: Tensor, mesh: DeviceMesh, dim: int) -> nn.Parameter:
    shards = distribute_tensor(weight.detach(), mesh, [Shard(dim)], src_data_rank=None)
    return nn.Parameter(shards, weight.requires_grad)
