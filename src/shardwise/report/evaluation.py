"""What a run's page says of its held-out scores."""

import json
import os
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
from markupsafe import Markup

from shardwise.config.schema.evaluation import LOSS
from shardwise.evaluation.scores import Comparison, comparisons_of
from shardwise.report.charts import COLOURS, Curve, chart
from shardwise.report.history import Series
from shardwise.run.best import Best
from shardwise.run.folder import RunFolder
from shardwise.run.metrics import Line, read_evaluations

Row = dict[str, Any]

_MOST_COMPARISONS, _MOST_ANSWERS, _MOST_CLASSES, _MOST_CHARACTERS = 3, 50, 20, 600


def evaluation_section(folder: RunFolder) -> dict[str, Any]:
    lines, best, comparisons = read_evaluations(folder.metrics_file), folder.best.read(), comparisons_of(folder)
    newest = next((each for each in comparisons if each.predictions and each.has_tuned), None)
    rows = _predictions(newest)
    changed = changed_answers(rows)
    return {
        "charts": _charts(lines, best),
        "steps": _key_steps(lines, best),
        "comparisons": without_repeats(comparisons)[:_MOST_COMPARISONS],
        "answered": newest,
        "answers": len(rows),
        "changed": len(changed),
        "shown": [_shortened(row) for row in _without_what_all_share(rows, changed[:_MOST_ANSWERS])],
        "confusion": confusion(rows),
    }


def best_mark(best: Best | None, field: str) -> list[Curve]:
    score = best.scores.get(field) if best else None
    if not best or score is None:
        return []
    return [Curve(np.array([best.step], float), np.array([score]), f"best: step {best.step:,}", COLOURS[2], "*")]


def _charts(lines: list[Line], best: Best | None) -> dict[str, Markup]:
    """One for each measure, with a curve for each set."""
    fields = list(dict.fromkeys(key for line in lines for key in line if key.startswith("eval_")))
    charts = {}
    for measure in (field for field in fields if "/" not in field and len(lines) > 1):
        own = [field for field in fields if field.partition("/")[0] == measure]
        colours, curves = [colour for colour in COLOURS[1:] + COLOURS[:1] if colour != COLOURS[2]], []
        for number, field in enumerate(own):
            series = Series()
            series.extend(lines, field)
            label = (field.partition("/")[2] or "all") if len(own) > 1 else ""
            curves += [Curve.of(series, label, colours[number % len(colours)], "o-")] if series else []
        title = "Held-out loss" if measure == LOSS else f"Held-out {measure.removeprefix('eval_')}"
        if curves:
            charts[title] = chart(curves + best_mark(best, measure), half=True)
    return charts


def _key_steps(lines: list[Line], best: Best | None) -> list[list[str]]:
    """The base, the best and the last evaluation, as a table with its heading."""
    by_step = {line["step"]: line for line in lines}
    steps = {"base": 0, "best": best.step if best else None, "last": lines[-1]["step"] if lines else None}
    shown = {f"{name}, step {step:,}": by_step[step] for name, step in steps.items() if step in by_step}
    fields = dict.fromkeys(key for line in shown.values() for key in line if key.startswith("eval_"))
    cells = [[key, *("" if line.get(key) is None else f"{line[key]:.4f}" for line in shown.values())] for key in fields]
    return [["", *shown], *cells] if len(shown) > 1 else []


def _predictions(comparison: Comparison | None) -> list[Row]:
    with suppress(OSError, ValueError):
        if comparison and comparison.predictions:
            return list(map(json.loads, comparison.predictions.read_bytes().splitlines()))
    return []


def without_repeats(comparisons: list[Comparison]) -> list[Comparison]:
    """Evaluating a step again, with a metric, gives a table that holds the earlier one."""

    def holds(one: Comparison, other: Comparison) -> bool:
        is_larger = one.step == other.step and len(one.scores) > len(other.scores)
        return is_larger and all(score in one.scores for score in other.scores)

    return [each for each in comparisons if not any(holds(other, each) for other in comparisons)]


def changed_answers(rows: list[Row]) -> list[Row]:
    """The wrong ones first, and first among those the ones that the base had right."""
    changed = [row for row in rows if row["answer"] != row["base_answer"]]
    return sorted(changed, key=lambda row: (row["score"], -row["base_score"]))


def confusion(rows: list[Row]) -> dict[str, Any] | None:
    """Where references are few and come again: how often each got which of them, or anything else, as its answer."""
    classes = sorted({row["reference"] for row in rows})
    if not 1 < len(classes) <= min(_MOST_CLASSES, len(rows) - 1):
        return None
    counts = Counter((row["reference"], row["answer"] if row["answer"] in classes else None) for row in rows)
    return {
        "classes": [_cut(name, 60) for name in classes],
        "counts": [[counts[real, said] for said in (*classes, None)] for real in classes],
    }


def _without_what_all_share(rows: list[Row], shown: list[Row]) -> list[Row]:
    """The template and the system prompt would fill the table. Whole lines go, so that no word is torn."""
    prompts = [row["prompt"].splitlines(keepends=True) for row in rows]
    if len(set(map(tuple, prompts))) < 2:
        return shown
    start, end = (len(os.path.commonprefix([each[::way] for each in prompts])) for way in (1, -1))  # noqa: RUF071
    own = ("".join(row["prompt"].splitlines(keepends=True)[start : -end or None]).strip() for row in shown)
    return [row | {"prompt": text or row["prompt"]} for row, text in zip(shown, own, strict=True)]


def _shortened(row: Row) -> Row:
    return {key: _cut(value, _MOST_CHARACTERS) if isinstance(value, str) else value for key, value in row.items()}


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-most // 2 :]}"
