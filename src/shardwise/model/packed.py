"""The module that engines train."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from shardwise.model.attention import Kernel, flash_kernel, packed_attention, plain_kernel
from shardwise.model.batch import Batch, take_rows
from shardwise.model.blueprint import Blueprint
from shardwise.model.loss import LossHead
from shardwise.spec.architecture import HEAD

ATTENTION = "shardwise_packed"

AttentionInterface.register(ATTENTION, packed_attention)


class PackedModel(nn.Module):
    """A stock decoder under our head. The two children keep their Hugging Face names, so the parameters do too."""

    def __init__(self, stock: PreTrainedModel, blueprint: Blueprint) -> None:
        super().__init__()
        self.config, self.architecture = stock.config, blueprint.architecture
        self.add_module(decoder := self.architecture.paths.decoder, stock.get_submodule(decoder))
        self.lm_head: LossHead | None = LossHead(stock.lm_head.weight, blueprint.compute_dtype, blueprint.fast_paths)
        self.fast_paths = set(blueprint.fast_paths)
        self.kernel: Kernel = (
            flash_kernel if {"flash_attention", "flash_attention_3"} & self.fast_paths else plain_kernel
        )
        self.autocast = blueprint.layout.precision.is_mixed
        self.compute_dtype = blueprint.compute_dtype
        self.balancing_loss = blueprint.config.model.balancing_loss
        self.tie()

    def forward(self, batch: Batch, hidden: Tensor | None = None) -> Tensor:
        """The weighted sum of the labels' losses; without gradients, that of each of the step's sequences.

        A pipeline stage takes or returns hidden states instead.
        """
        inputs = {"input_ids": batch.tokens} if hidden is None else {"inputs_embeds": hidden}
        balancing = {"output_router_logits": True} if self.balancing_loss and self.training else {}
        with torch.autocast(batch.tokens.device.type, self.compute_dtype, self.autocast, cache_enabled=False):
            output = self.part("decoder")(
                **inputs, **balancing, position_ids=batch.positions, use_cache=False, batch=batch, kernel=self.kernel
            )
            if self.lm_head is None:
                return output.last_hidden_state
            rows = take_rows(output.last_hidden_state.squeeze(0), batch.label_rows)
            loss = self.lm_head(rows, batch.labels, batch.label_weights)
        if not torch.is_grad_enabled():
            sums = loss.new_zeros(batch.step_sequences, dtype=torch.float64)
            return sums.index_add_(0, batch.label_sequences, loss.double())
        return loss + self._balancing_gradient(output.router_logits, batch) if balancing else loss

    def part(self, name: str) -> Any:
        """By its name in `ModulePaths`."""
        return attrgetter(getattr(self.architecture.paths, name))(self)

    def set_part(self, name: str, module: nn.Module | None) -> None:
        parent, _, child = getattr(self.architecture.paths, name).rpartition(".")
        setattr(self.get_submodule(parent), child, module)

    def own_layers(self) -> dict[int, nn.Module]:
        """By number. A pipeline stage has only some."""
        layers = enumerate(self.part("layers"))
        return {number: layer for number, layer in layers if hasattr(layer, self.architecture.paths.attention)}

    def tie(self) -> None:
        """Moving or splitting a shared parameter makes two of it, so this is called after each."""
        if self.config.tie_word_embeddings and self.lm_head and self.part("embedding"):
            self.lm_head.weight = self.part("embedding").weight

    def stock_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters by their Hugging Face names. A tied head goes by the embedding's."""
        tied = {HEAD: self.architecture.paths.embedding_weight} if self.config.tie_word_embeddings else {}
        return {
            tied.get(name, name).replace(".base_layer.", ".").replace(".default.", "."): parameter
            for name, parameter in self.named_parameters()
        }

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.stock_parameters().items() if parameter.requires_grad}

    def _balancing_gradient(self, router_logits: tuple[Tensor, ...], batch: Batch) -> Tensor:
        """Zero in value, so that the reported loss stays the cross-entropy."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        loss = load_balancing_loss_func(router_logits, self.config.num_local_experts, self.config.num_experts_per_tok)
        return (loss - loss.detach()) * self.balancing_loss * (batch.labels >= 0).sum()
