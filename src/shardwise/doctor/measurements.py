"""What the ranks have found becomes findings, and a hardware sheet."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from statistics import median

import yaml
from pydantic import BaseModel

from shardwise.config import Config
from shardwise.doctor.finding import Finding
from shardwise.planner.device import BANDWIDTH_SHARE

SLOW_SHARE = 0.75  # of the other nodes' median
SHEET_HEADING = "# Measured by `shardwise doctor`"


class Collective(BaseModel):
    latency_us: float
    gb_s: float


class Measured(BaseModel):
    host: str
    node: int
    matmul_tflops: float
    memory_gib: float | None = None
    within: dict[str, Collective] = {}  # the node
    between: dict[str, Collective] = {}  # nodes
    neighbours_gb_s: list[float] = []  # an all-reduce with the node before, and with the one after


# Each with its unit, and a rank's figure. A node is as fast as its slowest device.
_RATES: dict[str, tuple[str, Callable[[Measured], float | None]]] = {
    "matrix product": ("TFLOP/s", lambda rank: rank.matmul_tflops),
    "all-reduce within the node": ("GB/s", lambda rank: rank.within["all-reduce"].gb_s if rank.within else None),
    "link to its better neighbour": ("GB/s", lambda rank: max(rank.neighbours_gb_s, default=None)),
}


def of_nodes(by_host: Mapping[str, Sequence[Sequence]]) -> Iterator[Finding]:
    """A finding stands once for all the nodes that agree on it."""
    alike: dict[tuple[str, ...], tuple[Finding, list[str]]] = {}
    for host, findings in by_host.items():
        for finding in map(Finding._make, findings):
            key = finding if finding.is_problem else (finding.status, finding.topic)
            alike.setdefault(key, (finding, []))[1].append(host)
    for finding, hosts in alike.values():
        where = "every node" if len(hosts) == len(by_host) else ", ".join(hosts)
        yield finding._replace(detail=f"{where}: {finding.detail}")


def of_speeds(config: Config, ranks: Sequence[Measured]) -> Iterator[Finding]:
    hosts = ", ".join(dict.fromkeys(rank.host for rank in ranks))
    yield Finding("ok", "ranks", f"all {len(ranks)} connect, on {hosts}")
    rates = [rank.matmul_tflops for rank in ranks]
    spread = f"from {min(rates):.3g} to {max(rates):.3g}"
    yield Finding("ok", "matmul", f"{median(rates):.3g} TFLOP/s a device in {config.compute.precision}, {spread}")
    for scope, label in (("within", "within a node"), ("between", "between nodes")):
        for name in getattr(ranks[0], scope):
            results = [getattr(rank, scope)[name] for rank in ranks]
            latency, rate = median(each.latency_us for each in results), median(each.gb_s for each in results)
            yield Finding("ok", name, f"{label}: latency {latency:,.0f} µs, {rate:.3g} GB/s a device")
    if config.cluster.nodes > 1:
        yield from list(slow_nodes(ranks)) or [Finding("ok", "slow node", "none lags behind the others")]


def slow_nodes(ranks: Sequence[Measured]) -> Iterator[Finding]:
    hosts = {rank.node: rank.host for rank in ranks}
    for what, (unit, figure) in _RATES.items():
        rates: dict[int, float] = {}
        for rank in ranks:
            if rate := figure(rank):
                rates[rank.node] = min(rate, rates.get(rank.node, rate))
        for node, rate in rates.items():
            usual = median([other for each, other in rates.items() if each != node] or [rate])
            if rate < SLOW_SHARE * usual:
                detail = f"{hosts[node]}: its {what} reaches {rate:.3g} {unit}, and the others' {usual:.3g}"
                fix = f"Leave it out with cluster.sbatch=--exclude={hosts[node]}, and tell the cluster's staff."
                yield Finding("warning", "slow node", detail, fix)


def hardware_sheet(config: Config, ranks: Sequence[Measured]) -> str:
    """The device's own sheet, with what was measured in the place of what it assumes."""
    per_node, measured = int(config.cluster.devices), {}
    if config.hardware.is_cpu or config.compute.precision != "fp32":  # a GPU's sheet means a 16-bit product
        measured["matmul_tflops"] = median(rank.matmul_tflops for rank in ranks)
    if memory := [rank.memory_gib for rank in ranks if rank.memory_gib]:
        measured["memory_gib"] = min(memory)
    if ranks[0].within:
        measured["link_gb_s"] = median(rank.within["all-gather"].gb_s for rank in ranks) / BANDWIDTH_SHARE
    if ranks[0].between:
        of_node = per_node * median(rank.between["all-gather"].gb_s for rank in ranks)
        measured["network_gb_s"] = of_node / BANDWIDTH_SHARE
    values = config.hardware.model_dump(exclude={"must_fit"}) | {"devices_per_node": per_node}
    values |= {key: float(f"{value:.4g}") for key, value in measured.items()}
    return (
        f"{SHEET_HEADING} on {date.today()}, on {config.cluster.nodes} x {per_node} devices: "
        f"{', '.join(measured)}.\n"
        f"# Bandwidths are the measured all-gather's over {BANDWIDTH_SHARE}, the share that the plan uses.\n"
    ) + yaml.safe_dump(values, sort_keys=False)
