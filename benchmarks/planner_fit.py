"""Fits the planner's four constants of speed, once without each source: `python -m benchmarks.planner_fit`.

A fit is the point of a grid with the least mean of |log(predicted / measured)|. Every point is tried, so a fit owes
nothing to the shipped constants. It writes planner_fit.json, with which planner_published.py predicts each source.
"""

import json
import math
from itertools import product

from benchmarks.planner_published import FITS, FITTED, fitted_runs, median_size, speed_errors

GRID = {
    "FLOPS_PER_BYTE": (300, 600, 1200, 2400, 4800, 9600),
    "ATTENTION_SHARE": (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0),
    "COMPILED_TRAFFIC": (0.05, 0.2, 0.4, 0.6, 0.8),
    "OVERLAP": (0.2, 0.4, 0.6, 0.8, 1.0),
}


def fit(runs, trials, without=None):
    """`trials` has each point's constants, and the errors of all runs there."""

    def cost(trial):
        return sum(abs(math.log1p(error)) for run, error in zip(runs, trial[1], strict=True) if run.source != without)

    return min(trials, key=cost)


def main():
    runs = fitted_runs()
    points = (dict(zip(GRID, values, strict=True)) for values in product(*GRID.values()))
    trials = [(constants, speed_errors(runs, constants)) for constants in points]
    fits = {source: fit(runs, trials, without=source)[0] for source in dict.fromkeys(run.source for run in runs)}
    FITS.write_text(json.dumps(fits, indent=1) + "\n")
    shipped = {name: getattr(module, name) for name, module in FITTED.items()}
    for name, (constants, errors) in {
        "shipped": (shipped, speed_errors(runs, shipped)),
        "all": fit(runs, trials),
    }.items():
        print(f"{name}: {constants}, median error {median_size(errors):.1%}")
    for source, constants in fits.items():
        print(f"without {source}: {constants}")


if __name__ == "__main__":
    main()
