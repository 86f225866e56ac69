"""How the layers are dealt out to a pipeline's stages, and when each stage works on what."""

from dataclasses import dataclass
from functools import cache
from itertools import count, islice
from typing import Literal, NamedTuple

from shardwise.spec.architecture import Architecture


@cache
def layers_per_stage(model: Architecture, stages: int) -> tuple[int, ...]:
    """Balanced by arithmetic: the last stage also computes the head."""
    head_in_layers = model.embedding_parameters * model.depth / model.active_layer_weights
    sizes = [1] * stages
    for _ in range(model.depth - stages):
        # Early stages hold the most micro-batches at once, so among equals a later one takes the layer.
        loads = [*sizes[:-1], sizes[-1] + head_in_layers]
        sizes[min(reversed(range(stages)), key=loads.__getitem__)] += 1
    return tuple(sizes)


@cache
def chunk_layers(model: Architecture, stages: int, schedule: str) -> tuple[tuple[int, ...], ...]:
    """The numbers of the layers in each chunk. Chunk i is on stage i % stages.

    A stage has one chunk, or under `interleaved` one for each layer; those with fewer layers end in empty chunks.
    """
    sizes, numbers = layers_per_stage(model, stages), count()
    if schedule == "interleaved" and stages > 1:
        sizes = tuple(1 if turn < size else 0 for turn in range(max(sizes)) for size in sizes)
    return tuple(tuple(islice(numbers, size)) for size in sizes)


class Action(NamedTuple):
    direction: Literal["forward", "backward"]
    chunk: int
    batch: int


@dataclass(frozen=True)
class Timetable:
    """One clock for all stages. A result is sent and received at the tick that makes it, so none can deadlock."""

    schedule: str
    stages: int
    chunks: int  # of all stages together
    batches: int

    def tick(self, action: Action) -> int:
        direction, chunk, batch = action
        is_backward = direction == "backward"
        hops = 2 * self.chunks - 1 - chunk if is_backward else chunk  # how far the micro-batch has come
        if self.schedule == "layerwise" or self.stages == 1:
            return 2 * self.chunks * batch + hops
        if self.schedule == "gpipe":
            return batch + hops + (self.batches if is_backward else 0)
        if self.schedule == "interleaved":  # forward passes on even ticks and backward ones on odd, on all stages
            return 2 * (self._start(batch) + hops) - (1 if is_backward else 0)
        return 2 * batch + hops

    def in_flight(self, stage: int) -> int:
        """The most forward passes that wait on a stage for their backward pass."""
        ahead = {"layerwise": 1, "gpipe": self.batches, "interleaved": self.chunks + self.stages - 1 - 2 * stage}
        most = ahead.get(self.schedule, self.stages - stage) if self.stages > 1 else 1
        return min(most, self.batches * self.chunks // self.stages)

    @property
    def idle_share(self) -> float:
        """Of a step, when all chunks take equally long."""
        turns = (
            self.batches * self.chunks if self.schedule == "layerwise" else self._start(self.batches - 1) + self.chunks
        )
        return 1 - self.batches * self.chunks / self.stages / turns

    def _start(self, batch: int) -> int:
        """Micro-batches set out in rounds of one for each stage, and a round passes all chunks before the next."""
        return batch // self.stages * self.chunks + batch % self.stages
