"""A whole copy of the training state on every rank."""

from collections.abc import Sequence
from contextlib import nullcontext

from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from shardwise.data.packing import MicroBatch
from shardwise.engines.native import NativeEngine, fill
from shardwise.engines.ranks import Ranks
from shardwise.errors import RunError
from shardwise.model.batch import Batch
from shardwise.model.blueprint import Blueprint
from shardwise.model.build import allocate, meta_model
from shardwise.model.recompute import enable_recomputation
from shardwise.model.weights import Weights


class DdpEngine(NativeEngine):
    def __init__(self, blueprint: Blueprint, ranks: Ranks, weights: Weights) -> None:
        super().__init__(blueprint, ranks)
        self.model = meta_model(blueprint)
        enable_recomputation(self.model, blueprint)
        allocate(self.model, ranks.device, ranks.device)
        fill(self.model, weights)
        self.wrapper = self._wrap() if ranks.size > 1 else None
        self.start_optimizer(self.model.trained_parameters())

    def accumulate(self, batches: Sequence[MicroBatch], scale: float) -> list[Tensor]:
        losses = []
        for number, batch in enumerate(batches, 1):
            with self.wrapper.no_sync() if self.wrapper and number < len(batches) else nullcontext():
                loss = (self.wrapper or self.model)(own := Batch(batch, self.ranks.device))
                (loss * (scale * self.ranks.size)).backward()  # DDP takes the mean over ranks
            losses.append(own.losses)
        return losses

    def clear_gradients(self) -> None:
        # DDP's gradients are views of its buckets; new ones would double the memory.
        self.model.zero_grad(set_to_none=self.wrapper is None)

    def _wrap(self) -> DistributedDataParallel:
        options = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
        accelerator = Accelerator(cpu=self.ranks.device.type == "cpu", mixed_precision="no", kwargs_handlers=[options])
        wrapper = accelerator.prepare(self.model)
        if not isinstance(wrapper, DistributedDataParallel) or accelerator.num_processes != self.ranks.size:
            raise RunError(f"Accelerate gave {type(wrapper).__name__} on {accelerator.num_processes} ranks, not DDP.")
        return wrapper
