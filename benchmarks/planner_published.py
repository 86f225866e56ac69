"""The planner's predictions beside published training runs.

    python -m benchmarks.planner_published [PLOT.png]

planner_published.csv has each run's figures, its source as `repository path@commit`, and the nearest Shardwise
settings. The grades are model-labelled: A, the source pins the setup; B, a setting is a default or was inferred.
Runs marked `left_out` were added after the formulas were written, and are in no fit.
Memory is compared only where the source reports allocated or active bytes, since reserved bytes include cache.

An error is predicted / measured - 1. The functions that return tables are also blocks of docs/planner.md.
"""

import csv
import json
import statistics
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

from shardwise.cli.common import print_table
from shardwise.config import compose
from shardwise.planner import device, speed
from shardwise.planner.activations import hidden_state_bytes
from shardwise.planner.candidate import Candidate
from shardwise.planner.placement import Placement
from shardwise.planner.resolve import rank
from shardwise.spec.layout import Prediction
from shardwise.units import GIB

PLAIN = ["compute.compile=false", "compute.offload_activations=false", "compute.mlp_tiles=1"]
FITTED = {"FLOPS_PER_BYTE": device, "ATTENTION_SHARE": speed, "COMPILED_TRAFFIC": speed, "OVERLAP": speed}
FITS = Path(__file__).with_name("planner_fit.json")  # which planner_fit.py writes
SPREAD = ["Runs", "Lowest", "Median", "Highest"]


@dataclass(frozen=True)
class Run:
    name: str
    source: str
    is_left_out: bool
    went_out_of_memory: bool
    gib: float | None
    tokens_per_s: float | None
    candidate: Candidate
    predicted: Prediction

    @property
    def memory_error(self):
        return self.predicted.memory_gib["peak_allocated"] / self.gib - 1

    @property
    def speed_error(self):
        return self.predicted.tokens_per_s_per_device / self.tokens_per_s - 1

    @property
    def is_lora_under_fsdp1(self):
        """In transformers' Trainer, whose checkpointing was reentrant. planner_fsdp1.py shows what that costs."""
        placement = self.candidate.placement
        return self.source.endswith("/fms-acceleration") and placement.adapters and placement.layout.uses_fsdp

    @property
    def fsdp1_gib(self):
        """One more hidden state for each layer."""
        placement = self.candidate.placement
        return placement.model.depth * self.candidate.load.largest.rows * hidden_state_bytes(placement) / GIB


@contextmanager
def as_published(constants=()):
    """These programs have the stock norms and adapters. `constants` take the place of the fitted ones."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(Placement, "has_fused_kernels", False))
        for name, value in dict(constants).items():
            stack.enter_context(patch.object(FITTED[name], name, value))
        device.device_rates.cache_clear()
        stack.callback(device.device_rates.cache_clear)
        yield


@cache
def published_runs():
    """Each run that Shardwise's settings can express."""

    def run(row):
        with as_published():
            candidate = rank(compose(None, [*PLAIN, *row["settings"].split()]), None).candidates[0]
            predicted = candidate.prediction(None)
        figures = (float(row[key]) if row[key] else None for key in ("allocated_gib", "tokens_per_s_per_device"))
        flags = bool(row["left_out"]), bool(row["out_of_memory"])
        return Run(row["run"], row["source"].split()[0], *flags, *figures, candidate, predicted)

    with Path(__file__).with_suffix(".csv").open() as file:
        return [run(row) for row in csv.DictReader(file) if not row["cannot_express"]]


def fitted_runs():
    return [run for run in published_runs() if run.tokens_per_s and not run.is_left_out]


def speed_errors(runs, constants):
    with as_published(constants):
        anew = [Candidate(replace(run.candidate.placement), run.candidate.load) for run in runs]
        return [each.tokens_per_s_per_device / run.tokens_per_s - 1 for run, each in zip(runs, anew, strict=True)]


def percent(error):
    return f"{error:+z.0%}"


def spread(errors):
    return [str(len(errors)), *map(percent, (min(errors), statistics.median(errors), max(errors)))]


def median_size(errors):
    return statistics.median(map(abs, errors))


def memory_table():
    runs = [run for run in published_runs() if run.gib]
    others = [run for run in runs if not run.is_lora_under_fsdp1]
    groups = {
        "Known when the formulas were written": [run for run in others if not run.is_left_out],
        "Added after the formulas were written": [run for run in others if run.is_left_out],
        "LoRA and QLoRA under FSDP1": [run for run in runs if run.is_lora_under_fsdp1],
        "All": runs,
    }
    errors = {name: [run.memory_error for run in group] for name, group in groups.items()}
    rows = [[name, *spread(each), str(sum(error < -0.1 for error in each))] for name, each in errors.items()]
    return ["Peak allocated memory", *SPREAD, "Over 10% too low"], rows


def verdict_table():
    rows = []
    for outcome, failed in (("Finished", False), ("Went out of memory, or has no result", True)):
        fits = [run.predicted.fits for run in published_runs() if run.went_out_of_memory == failed]
        rows.append([outcome, str(fits.count(True)), str(fits.count(False))])
    return ["The published run", "Predicted to fit", "Predicted not to fit"], rows


def fsdp1_table():
    rows = []
    for run in published_runs():
        if run.gib and run.is_lora_under_fsdp1 and run.is_left_out and run.candidate.layout.world_size == 4:
            method, tokens = run.candidate.placement.method.name, run.candidate.layout.micro_tokens
            mended = run.memory_error + run.fsdp1_gib / run.gib
            rows.append([f"`{method}`", f"{tokens:,}", f"{run.gib:.1f}", percent(run.memory_error), percent(mended)])
    return ["Method", "Tokens a device", "Published GiB", "Error", "With one more hidden state a layer"], rows


def left_out_speed_errors():
    """By source, with the constants that were fitted to all the other sources."""
    fits = json.loads(FITS.read_text())
    return {name: speed_errors([run for run in fitted_runs() if run.source == name], fits[name]) for name in fits}


def speed_table():
    def cells(errors):
        return [*spread(errors), f"{median_size(errors):.0%}"]

    by_source = left_out_speed_errors()
    rows = [[f"`{source}`", *cells(errors)] for source, errors in by_source.items()]
    rows.append(["All, each left out of its fit", *cells([error for each in by_source.values() for error in each])])
    for name, is_left_out in (
        ("The same runs, with the shipped constants", False),
        ("Added after the formulas were written", True),
    ):
        runs = [run for run in published_runs() if run.tokens_per_s and run.is_left_out == is_left_out]
        rows.append([name, *cells([run.speed_error for run in runs])])
    return ["Tokens/s", *SPREAD, "Median without sign"], rows


def constants_table():
    rows = []
    for name, module in FITTED.items():
        refitted = [constants[name] for constants in json.loads(FITS.read_text()).values()]
        rows.append([f"`{name}`", f"{getattr(module, name):,}", f"{min(refitted):,} to {max(refitted):,}"])
    return ["Constant", "Shipped", "Fitted without one source"], rows


TABLES = {
    "memory": memory_table,
    "verdicts": verdict_table,
    "fsdp1": fsdp1_table,
    "speed": speed_table,
    "constants": constants_table,
}


def plot(path):
    import matplotlib.pyplot as plt

    runs = published_runs()
    points = {
        "peak allocated GiB": [(run.gib, run.memory_error) for run in runs if run.gib],
        "tokens/s a device": [(run.tokens_per_s, run.speed_error) for run in runs if run.tokens_per_s],
    }
    figure, panels = plt.subplots(1, 2, figsize=(9, 4.4), layout="constrained")
    for panel, (unit, pairs), band in zip(panels, points.items(), (0.1, 0.2), strict=True):
        measured, predicted = [each for each, _ in pairs], [each * (1 + error) for each, error in pairs]
        ends = [0.7 * min(measured + predicted), 1.4 * max(measured + predicted)]
        low, high = ([end * (1 + sign * band) for end in ends] for sign in (-1, 1))
        panel.fill_between(ends, low, high, color="0.88", label=f"within {band:.0%}")
        panel.plot(ends, ends, color="0.5", linewidth=0.8)
        panel.scatter(measured, predicted, s=16, label=f"{len(pairs)} published runs", zorder=3)
        panel.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="measured", ylabel="predicted", title=unit)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter("{x:,.0f}")
        panel.legend(loc="upper left", frameon=False)
    figure.savefig(path, dpi=110)


def each_run():
    def cells(run):
        memory = [f"{run.gib:.1f}", percent(run.memory_error)] if run.gib else ["", ""]
        rate = [f"{run.tokens_per_s:,.0f}", percent(run.speed_error)] if run.tokens_per_s else ["", ""]
        return [
            run.name,
            *memory,
            *rate,
            *("yes" if b else "no" for b in (not run.went_out_of_memory, run.predicted.fits)),
        ]

    return ["Run", "GiB", "Error", "Tokens/s", "Error", "Finished", "Said to fit"], list(map(cells, published_runs()))


def main():
    for headings, rows in (table() for table in (each_run, *TABLES.values())):
        print_table([headings, *rows], right_aligned=range(1, len(headings)))
        print()
    if len(sys.argv) > 1:
        plot(sys.argv[1])


if __name__ == "__main__":
    main()
