"""The module that engines train."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardwise.model.adapters import plain_name
from shardwise.model.attention import kernel_of
from shardwise.model.batch import Batch, take_rows
from shardwise.model.blueprint import Blueprint
from shardwise.model.head import HeadInput
from shardwise.model.loss import LossHead, weighted_losses
from shardwise.model.mixers import mixing
from shardwise.model.stock import saved_buffers


def tie(model: nn.Module, ties: Mapping[str, str], stock_name: Callable[[str], str] = plain_name) -> None:
    places = {stock_name(name): name for name, _ in model.named_parameters(remove_duplicate=False)}
    for second, first in ties.items():
        if first in places and second in places:
            owner, _, attribute = places[second].rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(places[first]))


class OtherStagesLayer(nn.Module):
    """Keeps the numbering of the layers in a pipeline, and so the parameters' names."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(layer).items() if isinstance(value, str)})  # its type

    def forward(self, hidden: Tensor, *args: Any, **options: Any) -> Tensor:
        return hidden


class PackedModel(nn.Module):
    """The stock model up to its head, and then our head, where that can stand in."""

    def __init__(self, stock: PreTrainedModel, blueprint: Blueprint) -> None:
        super().__init__()
        self.stock, self.config, self.architecture = stock, stock.config, blueprint.architecture
        self.lm_head: LossHead | None = None
        if self.architecture.has_plain_head:
            head = self.part("head")
            self.lm_head = LossHead(head.weight, blueprint.compute_dtype, blueprint.fast_paths, head.bias)
            self.set_part("head", HeadInput(self.architecture.vocab, blueprint.compute_dtype))
        self.fast_paths = set(blueprint.fast_paths)
        self.kernel = kernel_of(self.fast_paths)
        self.is_packed = self.architecture.packing != "single"
        self.autocast = blueprint.layout.precision.is_mixed
        self.compute_dtype = blueprint.compute_dtype
        self.balancing_loss = blueprint.config.model.balancing_loss
        self.tie()

    def forward(self, batch: Batch, hidden: Tensor | None = None) -> Tensor:
        """The weighted sum of the labels' losses; without gradients, `batch.losses`, which is set either way.

        A pipeline stage takes or returns hidden states instead.
        """
        balances = self.balancing_loss and self.training
        with torch.autocast(batch.tokens.device.type, self.compute_dtype, self.autocast, cache_enabled=False):
            output = self._run_stock(batch, hidden, {"output_router_logits": True} if balances else {})
            if not self.architecture.has_plain_head:
                loss, each = weighted_losses(output.logits.squeeze(0)[batch.label_rows], batch.labels, batch.weights)
            elif self.lm_head is None:
                return self.part("head").take()
            else:
                self.lm_head.bend = self.lm_head.bend or self.part("head").bend_of(output.logits)
                rows = take_rows(self.part("head").take().squeeze(0), batch.label_rows)
                loss, each = self.lm_head(rows, batch.labels, batch.weights)
        batch.losses = batch.by_sequence(each)
        if not torch.is_grad_enabled():
            return batch.losses
        if balances:  # zero in value, so that the reported loss stays the cross-entropy
            return loss + (output.aux_loss - output.aux_loss.detach()) * self.balancing_loss * (batch.labels >= 0).sum()
        return loss

    def part(self, name: str) -> Any:
        """By its name in `ModulePaths`."""
        path = getattr(self.architecture.paths, name)
        return attrgetter(path)(self.stock) if path or name != "decoder" else self.stock

    def set_part(self, name: str, module: nn.Module | None) -> None:
        parent, _, child = getattr(self.architecture.paths, name).rpartition(".")
        setattr(self.stock.get_submodule(parent), child, module)

    def own_layers(self) -> dict[int, nn.Module]:
        """By number. A pipeline stage has only some."""
        layers = enumerate(self.part("layers"))
        return {number: layer for number, layer in layers if not isinstance(layer, OtherStagesLayer)}

    def tie(self) -> None:
        """Moving or splitting a shared parameter makes two of it, so this is called after each."""
        tie(self, self.architecture.ties, self._stock_name)

    def stock_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters by their Hugging Face names. A tied head goes by the embedding's."""
        named = ((self._stock_name(name), parameter) for name, parameter in self.named_parameters())
        return {self.architecture.ties.get(name, name): parameter for name, parameter in named}

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.stock_parameters().items() if parameter.requires_grad}

    def saved_buffers(self) -> dict[str, Tensor]:
        return {name: self.stock.get_buffer(name) for name in saved_buffers(self.stock)}

    def _run_stock(self, batch: Batch, hidden: Tensor | None, options: dict[str, Any]) -> Any:
        options |= {"input_ids": batch.tokens} if hidden is None else {"inputs_embeds": hidden}
        if self.is_packed:
            options |= {"position_ids": batch.positions, "batch": batch, "kernel": self.kernel}
        else:
            assert len(batch.key_lengths) == 1, "stock attention would let sequences see each other"
        with mixing(batch), ExitStack() as hooks:
            if hidden is not None:  # past whatever the model does to its embeddings
                first = self.part("layers")[0]
                hooks.enter_context(first.register_forward_pre_hook(lambda _, args: (hidden, *args[1:])))
            return self.stock(**options, use_cache=False)

    def _stock_name(self, name: str) -> str:
        root, _, rest = name.partition(".")
        name = rest if root == "stock" else f"{self.architecture.paths.head}.{rest}"
        return plain_name(name)
