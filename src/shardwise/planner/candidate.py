"""A layout with its predictions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from shardwise.config import Config
from shardwise.planner.flops import needed_flops, peak_flops
from shardwise.planner.memory import Memory, predict_memory
from shardwise.planner.placement import Placement
from shardwise.planner.speed import Speed, predict_speed
from shardwise.planner.workload import Load, Workload
from shardwise.spec.layout import Layout, Prediction
from shardwise.units import GIB

_ROOMY = 0.93  # chosen, not measured: speed is bought with memory only up to this share of the device


@dataclass(frozen=True)
class Candidate:
    placement: Placement
    load: Load

    @classmethod
    def of(cls, config: Config, workload: Workload, layout: Layout) -> Self:
        return cls(Placement.of(config, workload.model, layout), workload.load(layout.replicas, layout.micro_tokens))

    @property
    def layout(self) -> Layout:
        return self.placement.layout

    @cached_property
    def memory(self) -> Memory:
        return predict_memory(self.placement, self.load)

    @cached_property
    def speed(self) -> Speed:
        return predict_speed(self.placement, self.load)

    @cached_property
    def seconds(self) -> float:
        return self.speed.seconds.total

    @cached_property
    def fullness(self) -> float:
        """The share of the device's memory, or of the host's where that is larger."""
        device = self.placement.device
        host = self.memory.host / device.host_capacity if device.host_capacity else 0
        return max(self.memory.total / device.capacity, host)

    @property
    def fits(self) -> bool:
        return self.fullness <= 1

    @property
    def has_room(self) -> bool:
        return self.fullness <= _ROOMY

    @property
    def tokens_per_s_per_device(self) -> float:
        return self.load.total.keys / self.seconds / self.layout.world_size

    @property
    def mfu(self) -> float | None:
        flops = needed_flops(self.placement.model, self.placement.method, self.load.total)
        peak = peak_flops(self.placement.hardware, self.layout.precision)
        return flops / self.seconds / self.layout.world_size / peak if peak else None

    @property
    def busy_share(self) -> float:
        """How evenly a step's tokens fill the replicas."""
        return self.load.total.rows / self.load.busiest.rows / self.layout.replicas

    def run_seconds(self, steps: int) -> float:
        return steps * self.seconds + self.speed.reference

    def prediction(self, steps: int | None) -> Prediction:
        memory = self.memory
        parts = vars(memory.largest) | {"peak_allocated": memory.peak, "total": memory.total}
        hours = self.run_seconds(steps) / 3600 if steps else None
        return Prediction(
            fits=self.fits,
            compiled=self.layout.compiled,
            memory_gib={name: count / GIB for name, count in parts.items()},
            peak_phase=memory.peak_phase,
            host_gib=memory.host / GIB,
            nvme_gib=memory.nvme / GIB,
            checkpoint_gib=self.placement.checkpoint_bytes / GIB,
            tokens_per_s_per_device=self.tokens_per_s_per_device,
            mfu=self.mfu,
            step_seconds=vars(self.speed.seconds) | {"total": self.seconds},
            tokens_to_hide_network=self.speed.hiding_tokens,
            busy_share=self.busy_share,
            hours=hours,
            gpu_hours=hours and hours * self.layout.world_size,
            reference_hours=self.speed.reference / 3600,
        )
