"""Pipeline parallelism. A model that is not pipelined is one stage.

Stages pass activations point to point rather than through `torch.distributed.pipelining`, which fixes the shapes and
the number of micro-batches at the first step. Every stage packs the same step, so each knows what will arrive, and
nothing is padded.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise.model.batch import Batch
from shardwise.model.loss import LossHead
from shardwise.model.packed import OtherStagesLayer, PackedModel
from shardwise.spec.layout import Layout
from shardwise.spec.timetable import Action, Timetable, chunk_layers


class PipelineStage:
    """Drops from the model what other stages hold."""

    def __init__(self, model: PackedModel, mesh: DeviceMesh, layout: Layout) -> None:
        self.model, self.layout = model, layout
        self.chunks = chunks = chunk_layers(model.architecture, layout.pipeline, layout.schedule)
        self.index, self.count, self.group = mesh.get_local_rank(), mesh.size(), mesh.get_group()
        self.own_chunks = range(self.index, len(chunks), self.count)
        self._layers_of: dict[int, nn.ModuleList] = {}
        if self.count > 1:
            self._drop_other_stages()
        self._outbox: list[dist.P2POp] = []
        self._inbox: dict[Action, Tensor] = {}
        if self.count > 1:  # NCCL wants every rank of a group in its first operation
            dist.all_reduce(torch.zeros(1, device=mesh.device_type), group=self.group)

    def train(self, batches: Sequence[Batch], scale: float, before_backward: Callable[[bool], None]) -> list[Tensor]:
        """Returns the losses on the last stage. `before_backward` learns whether this is the last micro-batch."""
        in_flight: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}
        losses = []
        for action in self._actions(self.layout.schedule, batches, ("forward", "backward")):
            if action.direction == "forward":
                in_flight[action.chunk, action.batch] = self._forward(action, batches[action.batch])
                continue
            inputs, output = in_flight.pop((action.chunk, action.batch))
            gradient = self._inbox.pop(action, None)
            if gradient is None:
                losses.append(batches[action.batch].losses)
                gradient = torch.full_like(output, scale)
            before_backward(action.batch == len(batches) - 1)
            output.backward(gradient)
            if inputs is not None:
                self._post(inputs.grad, action.chunk - 1)
            del inputs, output, gradient
        return losses

    def evaluate(self, batches: Sequence[Batch]) -> list[Tensor]:
        losses = []
        for action in self._actions("interleaved", batches, ("forward",)):  # it suits any number of chunks
            _, output = self._forward(action, batches[action.batch])
            losses += [output] if action.chunk == len(self.chunks) - 1 else []
        return losses

    def exchange_tied_gradient(self, gradient: Tensor) -> None:
        """The first and last stage each hold the tied embedding, and each has seen one of its two uses."""
        peer = self.count - 1 - self.index
        theirs = torch.empty_like(gradient)
        self._post(gradient, peer)
        self._exchange([(theirs, peer)])
        gradient += theirs

    def _drop_other_stages(self) -> None:
        chunks = self.chunks
        self.model.set_part("layers", self._only([number for chunk in self.own_chunks for number in chunks[chunk]]))
        if self.index > 0:
            self.model.set_part("embedding", None)
        if self.index < self.count - 1:
            self._set_end(nn.Identity(), None)
        self._layers_of = {chunk: self._only(chunks[chunk]) for chunk in self.own_chunks}

    def _actions(self, schedule: str, batches: Sequence[Batch], directions: Sequence[Any]) -> Iterator[Action]:
        """This stage's, in order. In between, it sends what they post and fills the inbox."""
        timetable = Timetable(schedule, self.count, len(self.chunks), len(batches))
        due: dict[int, Action] = {}
        arriving: dict[int, list[tuple[Action, int]]] = defaultdict(list)
        for action in map(Action._make, product(directions, self.own_chunks, range(len(batches)))):
            due[timetable.tick(action)] = action
            source = action.chunk + (1 if action.direction == "backward" else -1)
            if 0 <= source < len(self.chunks):
                arriving[timetable.tick(action._replace(chunk=source))].append((action, source))
        for tick in sorted({*due, *arriving}):
            if tick in due:
                yield due[tick]
            self._inbox |= {action: self._empty_hidden(batches[action.batch]) for action, _ in arriving[tick]}
            self._exchange([(self._inbox[action], source) for action, source in arriving[tick]])

    def _forward(self, action: Action, batch: Batch) -> tuple[Tensor | None, Tensor]:
        model, is_last = self.model, action.chunk == len(self.chunks) - 1
        if self.count == 1:
            return None, model(batch)
        layers, end = model.part("layers"), (model.part("norm"), model.lm_head)

        def hide_other_chunks(*_: Any) -> None:  # a hook, since FSDP's own must first see the whole stage
            model.set_part("layers", self._layers_of[action.chunk])
            if not is_last:
                self._set_end(nn.Identity(), None)

        inputs = self._inbox.pop(action, None)
        try:
            with model.register_forward_pre_hook(hide_other_chunks):
                output = model(batch, None if inputs is None else inputs.requires_grad_(torch.is_grad_enabled()))
        finally:
            model.set_part("layers", layers)
            self._set_end(*end)
        if not is_last:
            self._post(output, action.chunk + 1)
        return inputs, output

    def _set_end(self, norm: nn.Module, head: LossHead | None) -> None:
        self.model.set_part("norm", norm)
        self.model.lm_head = head

    def _only(self, numbers: Sequence[int]) -> nn.ModuleList:
        layers = enumerate(self.model.part("layers"))
        return nn.ModuleList(layer if number in numbers else OtherStagesLayer(layer) for number, layer in layers)

    def _empty_hidden(self, batch: Batch) -> Tensor:
        rows = math.ceil(batch.tokens.shape[1] / self.layout.tensor)
        return batch.tokens.new_empty((1, rows, self.model.architecture.hidden), dtype=self.model.compute_dtype)

    def _post(self, tensor: Tensor | None, chunk: int) -> None:
        assert tensor is not None
        self._outbox.append(self._operation(dist.isend, tensor.detach().contiguous(), chunk))

    def _exchange(self, expected: Sequence[tuple[Tensor, int]]) -> None:
        """Sends what is posted while it receives; done one after the other, neighbours would deadlock."""
        operations = self._outbox + [self._operation(dist.irecv, tensor, chunk) for tensor, chunk in expected]
        self._outbox = []
        for request in dist.batch_isend_irecv(operations) if operations else ():
            request.wait()

    def _operation(self, kind: Callable[..., Any], tensor: Tensor, chunk: int) -> dist.P2POp:
        return dist.P2POp(kind, tensor, group=self.group, group_peer=chunk % self.count)
