"""The page of a sweep."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardwise.report import render
from shardwise.report.charts import COLOURS, GREY, Curve, chart
from shardwise.report.history import History
from shardwise.run.folder import RunFolder

_FIELDS = {"loss": "Training loss", "eval_loss": "Evaluation loss", "grad_norm": "Gradient norm, before clipping"}


def sweep_page(sweep: Mapping[str, Any]) -> str:
    """`sweep` holds the fields of its status, the best trial first. The table is the legend."""
    trials = sweep["trials"]
    colours = [*COLOURS, *[GREY] * len(trials)][: len(trials)]
    metric = sweep["metric"]
    titles = {metric: f"Held-out {metric.removeprefix('eval_')}"} | _FIELDS
    curves: dict[str, list[Curve]] = {field: [] for field in titles}
    for trial, colour in reversed(list(zip(trials, colours, strict=True))):  # the best is drawn on top
        for field, series in History(RunFolder(trial["dir"]).metrics_file, titles).series.items():
            style = "o-" if field.startswith("eval_") else "-"
            curves[field] += [Curve.of(series, colour=colour, style=style)] if series else []
        if trial["best_step"] is not None and trial["score"] is not None:
            curves[metric].append(Curve(np.array([trial["best_step"]]), np.array([trial["score"]]), "", colour, "*"))
    return render(
        "sweep",
        name=sweep["dir"].name,
        sweep=sweep,
        rows=list(zip(trials, colours, strict=True)),
        keys=list(dict.fromkeys(key for trial in trials for key in trial["overrides"])),
        charts={titles[field]: chart(drawn, wide=True) for field, drawn in curves.items() if drawn},
    )
