"""The page of one run."""

import json
import shlex
import statistics
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from shardwise.data.steps import step_size
from shardwise.report import render
from shardwise.report.charts import COLOURS, GREY, Curve, chart
from shardwise.report.evaluation import best_mark, evaluation_section
from shardwise.report.history import History
from shardwise.report.profile import read_profiles
from shardwise.run.folder import RunFolder
from shardwise.run.metrics import Line, last_evaluation, last_lines, last_steps
from shardwise.run.state import Launch, RunState
from shardwise.spec.layout import Layout
from shardwise.spec.tables import LOGPROBS, REWARDS
from shardwise.units import format_measured

_SLOWEST_SHOWN = 4
_CHARTED = ("loss", "eval_loss", "grad_norm", "lr", "peak_memory_gib", "tokens_per_s", "mfu", *REWARDS, *LOGPROBS)
_TIMES = ("seconds", "data_seconds", "wait_seconds", "save_seconds", "eval_seconds", "reference_seconds")


def run_page(folder: RunFolder, state: RunState) -> str:
    """The run has at least one step."""
    config, path = folder.config(), folder.metrics_file
    last_step = last_lines(path, 1)[0]["step"]
    marks, shared = restarts(state.launches), _latest_with_many_ranks(state.launches, last_step)
    history = History(path, _CHARTED + _TIMES, shared)
    series = history.series
    loss = [Curve.of(series["loss"], "training")]
    loss += [Curve.of(series["eval_loss"], "evaluation", COLOURS[1], "o-")] if series["eval_loss"] else []
    loss += best_mark(best := folder.best.read(), "eval_loss")
    parts = time_spent([{field: series[field].total for field in _TIMES}], state.launches)
    verb = "train" if config.cluster.name == "local" else "submit"
    return render(
        "run",
        name=folder.path.name,
        state=state,
        config=config,
        step_size=step_size(config),
        tiles=_tiles(state, path, last_step, sum(parts.values())) | ({"best step": f"{best.step:,}"} if best else {}),
        evaluation=evaluation_section(folder),
        loss=chart(loss, marks, wide=True),
        charts=_preference_charts(history, marks)
        | _small_charts(history, last_step, state.launches, marks, config.hardware.is_cpu),
        parts=parts,
        colours=(COLOURS[2], COLOURS[0], COLOURS[1], COLOURS[3], GREY, COLOURS[4]),
        slowest=slowest_ranks(history),
        shared_from=shared.start,
        launches=[(launch, describe_layout(launch)) for launch in state.launches],
        profiles=read_profiles(folder),
        samples=json.loads(folder.samples_file.read_bytes()) if folder.samples_file.is_file() else [],
        command=shlex.join(["shardwise", verb, str(folder.config_file), f"run.dir={folder.path}-again"]),
        settings=config.to_yaml(),
    )


def time_spent(steps: Sequence[Line], launches: Sequence[Launch]) -> dict[str, float]:
    """Seconds. What follows a launch's last step is on record with the launch."""
    records = [*steps, *(launch.measured for launch in launches)]
    total, data, wait, save, *rest = (sum(record.get(field) or 0 for record in records) for field in _TIMES)
    others = {
        name: seconds
        for name, seconds in zip(("evaluating", "the reference"), rest, strict=True)
        if seconds > 0.001 * total
    }
    return {"data": data, "compute": max(0, total - data - wait), "waiting": wait, "saving": save} | others


def slowest_ranks(history: History) -> list[dict[str, Any]]:
    """Those that the others waited for the longest."""
    counts, waited = history.times_slowest, history.waited_for
    worst = sorted(waited, key=lambda rank: -waited[rank])[:_SLOWEST_SHOWN]
    return [{"rank": rank, "share": counts[rank] / counts.total(), "waited": waited[rank]} for rank in worst]


def restarts(launches: Sequence[Launch]) -> list[tuple[int, str]]:
    marks: dict[int, str] = {}
    for before, launch in pairwise(launches):
        if describe_layout(launch) != describe_layout(before):
            marks[launch.from_step] = f"now {describe_layout(launch)}"
        marks.setdefault(launch.from_step, "restart")
    return list(marks.items())


def describe_layout(launch: Launch) -> str:
    return str(Layout.from_settings(launch.layout))


def _kept_steps(launches: Sequence[Launch], last_step: int) -> list[range]:
    """Of each launch, the steps that no later one did again."""
    starts = [launch.from_step for launch in launches]
    return [range(start + 1, min([*starts[later:], last_step]) + 1) for later, start in enumerate(starts, 1)]


def _latest_with_many_ranks(launches: Sequence[Launch], last_step: int) -> range:
    """A rank's number means one device only within a launch."""
    kept = zip(launches, _kept_steps(launches, last_step), strict=True)
    return next((steps for launch, steps in reversed(list(kept)) if steps and _devices(launch) > 1), range(0))


def _devices(launch: Launch) -> int:
    return Layout.from_settings(launch.layout).world_size


def _tiles(state: RunState, path: Path, last_step: int, seconds: float) -> dict[str, str]:
    recent, evaluation = last_steps(path), last_evaluation(path)

    def shown(lines: Sequence[Line], field: str, form: str, fold: Any = statistics.median) -> str:
        values = [line[field] for line in lines if line.get(field) is not None]
        return form.format(fold(values)) if values else "not finite"

    return {
        "step": f"{last_step:,} of {state.total_steps:,}",
        "loss": shown(recent[-1:], "loss", "{:.4f}"),
        **({"evaluation loss": shown([evaluation], "eval_loss", "{:.4f}")} if evaluation else {}),
        "tokens/s": shown(recent, "tokens_per_s", "{:,.0f}"),
        "MFU": shown(recent, "mfu", "{:.1%}"),
        "peak memory": shown(recent, "peak_memory_gib", "{:.2f} GiB", max),
        "training time": format_measured(seconds),
    }


def _preference_charts(history: History, marks: Sequence[tuple[int, str]]) -> dict[str, Markup]:
    accuracy, margin = (history.series[field] for field in REWARDS)
    if not accuracy:
        return {}
    sides = [
        (history.series[field], field.partition("_")[0], colour)
        for field, colour in zip(LOGPROBS, COLOURS, strict=False)
    ]
    return {
        "Reward accuracy": chart([Curve.of(accuracy, "")], marks, percent=True),
        "Reward margin": chart([Curve.of(margin, "")], marks),
        "Log-probability of a reply": chart([Curve.of(*side) for side in sides if side[0]], marks),
    }


def _small_charts(
    history: History, last_step: int, launches: Sequence[Launch], marks: Sequence[tuple[int, str]], on_cpu: bool
) -> dict[str, Markup]:
    def planned(values: list[float | None]) -> list[Curve]:
        """One value a launch, over the steps that it has kept."""
        spans = zip(_kept_steps(launches, last_step), values, strict=True)
        points = [(step, value) for kept, value in spans if kept and value for step in (kept[0], kept[-1])]
        table = np.array(points, float)
        return [Curve(table[:, 0], table[:, 1], "plan", COLOURS[1], "--")] if points else []

    def measured(field: str, plan: Sequence[Curve] = (), **options: bool) -> Markup:
        own = Curve.of(history.series[field], "measured" if plan else "")
        return chart([own, *plan], marks, from_zero=True, **options)

    # Without a GPU the measure is the whole process, as in the plan's total.
    memory = [
        launch.predicted.get("memory_gib", {}).get("total" if on_cpu else "peak_allocated") for launch in launches
    ]
    speed = [launch.predicted.get("tokens_per_s_per_device", 0) * _devices(launch) for launch in launches]
    return {
        "Gradient norm, before clipping": measured("grad_norm"),
        "Learning rate": measured("lr"),
        "Peak memory of a device, GiB": measured("peak_memory_gib", planned(memory)),
        "Tokens per second": measured("tokens_per_s", planned(speed)),
        "MFU": measured("mfu", percent=True),
        "Seconds per step": measured("seconds"),
    }
