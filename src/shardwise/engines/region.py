"""The part of a tensor that one rank holds."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise.model.weights import Weights
from shardwise.spec.layout import chunk_bounds


class Region(NamedTuple):
    """A box in a tensor of `shape`; or, when `flat`, a range of its elements, which is how DeepSpeed cuts."""

    shape: tuple[int, ...]
    bounds: tuple[tuple[int, int], ...]
    flat: bool = False

    @classmethod
    def held_in(cls, tensor: Tensor) -> "Region":
        bounds = [(0, size) for size in tensor.shape]
        if isinstance(tensor, DTensor):
            # Innermost mesh dimension first: FSDP cuts what tensor parallelism has left.
            for axis, placement in reversed(list(enumerate(tensor.placements))):
                if (dim := getattr(placement, "dim", None)) is not None:
                    mesh, (start, end) = tensor.device_mesh, bounds[dim]
                    bounds[dim] = chunk_bounds(start, end, mesh.size(axis), mesh.get_local_rank(axis))
        return cls(tuple(tensor.shape), tuple(bounds))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(end - start for start, end in self.bounds)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def of(self, whole: Tensor) -> Tensor:
        """This region of a whole tensor, as a view."""
        return (whole.view(-1) if self.flat else whole)[tuple(slice(*bound) for bound in self.bounds)]

    def read(self, tensors: Mapping[str, Tensor], name: str) -> Tensor:
        """This region of one of them. A checkpoint gives a `part` without putting the whole together."""
        return tensors.part(name, self) if hasattr(tensors, "part") else self.of(tensors[name])

    def load(self, weights: Weights, name: str) -> Tensor:
        """This region of a parameter's first value."""
        return self.read(weights.trained, name) if name in weights.trained else self.of(weights.get(name, self.shape))


def local(tensor: Tensor) -> Tensor:
    """This rank's values, sharing memory with the tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
