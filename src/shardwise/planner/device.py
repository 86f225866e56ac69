"""The rates that one device and its links sustain, in operations and bytes a second.

Collectives follow the alpha-beta model: over p devices one takes alpha log p, plus its bytes at the lowest rate.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from shardwise.config.schema.hardware import Hardware
from shardwise.hardware import machine
from shardwise.units import GIB

# docs/planner.md says which of these were fitted to published runs.
FLOPS_PER_BYTE = 1200  # products in training are slower than a benchmark's best, by this much traffic to memory
BANDWIDTH_SHARE = 0.8  # of a memory's or a link's rated bandwidth
PEER_PCIE_SHARE = 0.3  # of PCIe's, when GPUs have no link of their own

# For what a sheet leaves out.
_MATMUL_SHARE_OF_PEAK = 0.8
_FP32_SHARE_OF_PEAK = 1 / 8  # as on a V100
_UNKNOWN_GPU = {"peak_tflops": 150, "memory_gb_s": 900, "pcie_gb_s": 31, "network_gb_s": 12.5, "nvme_gb_s": 6}
_CPU_CORE_FLOPS, _CPU_CORE_BYTES, _GLOO_BYTES = 60e9, 5e9, 1e9  # assumed, each a second

HOST_BYTES_PER_S = 60e9  # a node's RAM, as an optimizer on the CPU streams it
ALPHA = 1e-6  # seconds a hop


@dataclass(frozen=True)
class Device:
    capacity: float  # bytes; on CPU, a process's share of the node's
    host_capacity: float | None
    matmul: float
    memory: float
    link: float
    pcie: float
    network: float  # of the whole node
    nvme: float  # of the whole node


@lru_cache(maxsize=64)
def device_rates(sheet: Hardware, per_node: int, fp32: bool) -> Device:
    def rate(key: str) -> float:
        return BANDWIDTH_SHARE * 1e9 * (getattr(sheet, key) or _UNKNOWN_GPU[key])

    host = sheet.host_gib * GIB if sheet.host_gib else None
    if sheet.is_cpu:
        host = host or (sheet.memory_gib or machine.host_gib()) * GIB
        cores = machine.cores() / per_node
        tflops = sheet.matmul_tflops or sheet.peak_tflops
        flops, memory = tflops * 1e12 if tflops else cores * _CPU_CORE_FLOPS, cores * _CPU_CORE_BYTES
        return Device(host / per_node, host, flops, memory, _GLOO_BYTES, memory, _GLOO_BYTES, rate("nvme_gb_s"))

    peak = sheet.peak_tflops or _UNKNOWN_GPU["peak_tflops"]
    best = sheet.matmul_tflops or _MATMUL_SHARE_OF_PEAK * peak
    if fp32:
        best = _MATMUL_SHARE_OF_PEAK * (sheet.fp32_tflops or _FP32_SHARE_OF_PEAK * peak)
    memory, pcie = rate("memory_gb_s"), rate("pcie_gb_s")
    return Device(
        capacity=(sheet.memory_gib or 0) * GIB,
        host_capacity=host,
        matmul=1 / (1 / (best * 1e12) + 1 / (FLOPS_PER_BYTE * memory)),
        memory=memory,
        link=rate("link_gb_s") if sheet.link_gb_s else PEER_PCIE_SHARE * pcie / BANDWIDTH_SHARE,
        pcie=pcie,
        network=rate("network_gb_s"),
        nvme=rate("nvme_gb_s"),
    )


@dataclass(frozen=True)
class DeviceGroup:
    """Devices that communicate, and the bytes a second that each can send."""

    size: int
    beta: float
    crosses_nodes: bool = False

    def all_gather(self, whole: float) -> float:
        """`whole` is the bytes of the gathered tensor, of which a device already has its share."""
        return ALPHA * math.log2(self.size) + whole * (1 - 1 / self.size) / self.beta

    def reduce_scatter(self, whole: float) -> float:
        return self.all_gather(whole)

    def all_reduce(self, whole: float) -> float:
        return self.reduce_scatter(whole) + self.all_gather(whole)

    def all_to_all(self, own: float) -> float:
        return self.all_gather(own)

    def send(self, count: float) -> float:
        return ALPHA + count / self.beta if self.size > 1 else 0.0


def group_across_nodes(device: Device, per_node: int, size: int, stride: int = 1) -> DeviceGroup:
    """`size` ranks, `stride` apart. Groups like it are at work on the node's other devices, and share its network."""
    if size == 1 or per_node % (size * stride) == 0:
        return DeviceGroup(size, device.link)
    members_in_node = max(1, per_node / stride)
    return DeviceGroup(size, min(device.link, device.network * members_in_node / per_node), crosses_nodes=True)
