"""Prints where a run or a sweep stands."""

from collections import Counter
from typing import TYPE_CHECKING

from shardwise.cli.common import out, print_table
from shardwise.units import format_clock

if TYPE_CHECKING:
    from shardwise.commands.status import RunStatus
    from shardwise.sweep.results import SweepStatus


def print_status(result: "RunStatus") -> None:
    unfinished = result.state != "finished" and result.seconds_left is not None
    rows = {
        "state": result.state,
        "error": result.error,
        "job": _describe_job(result),
        "log": result.log if result.state != "finished" else None,
        "step": f"{result.step} of {result.total_steps}",
        "loss": None if result.loss is None else f"{result.loss:.4f}",
        "eval loss": None if result.eval_loss is None else f"{result.eval_loss:.4f}",
        "tokens/s": result.tokens_per_s and f"{result.tokens_per_s:,.0f}",
        "time left": format_clock(result.seconds_left or 0) if unfinished else None,
        "checkpoint": result.checkpoint_step and f"step {result.checkpoint_step}",
        "model": result.model_dir,
    }
    for label, value in rows.items():
        if value:
            out.print(f"{label:<12}{value}")


def _describe_job(result: "RunStatus") -> str | None:
    if not (job := result.job):
        return None
    parts = [f"{job.id} {job.state}" + (f" ({job.reason})" if job.reason else "")]
    parts += [f"expected to start {job.start}"] if job.is_waiting and job.start else []
    parts += [f"on {job.nodes}"] if job.nodes else []
    return ", ".join(parts + ([f"restarts: {job.restarts}"] if job.restarts else []))


def print_outcome(result: "RunStatus") -> None:
    """What a command says when the run that it waited for has ended."""
    for sample in result.samples:
        out.print(f"\nPrompt: {sample['prompt']}", style="bold")
        out.print(f"Before: {sample['before']}", style="dim")
        out.print(f"After:  {sample['after']}\n")
    if result.state == "finished":
        out.print(f"Finished after {result.step} steps. The model is in {result.model_dir}")
    elif result.state == "stopped":
        out.print(
            f"Stopped, with step {result.step} of {result.total_steps} saved. The same command continues the run."
        )
    else:
        print_status(result)


def print_sweep(result: "SweepStatus") -> None:
    keys = result.keys
    rows = [["rank", result.metric.replace("_", " "), "state", "step", *keys, "trial"]]
    for trial in result.trials:
        score = getattr(trial, result.metric)
        step = f"{trial.step}/{trial.total_steps}" if trial.total_steps else ""
        values = [" ".join(trial.overrides.get(key, "").split()) for key in keys]
        rows.append(
            [str(trial.rank or ""), "" if score is None else f"{score:.4f}", trial.state, step, *values, trial.dir.name]
        )
    print_table(rows)

    for trial in result.trials:
        if trial.error:
            out.print(f"\n{trial.dir.name} {trial.state}: {trial.error}" + (f"\nLog: {trial.log}" if trial.log else ""))
    counts = ", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in result.trials).items())
    out.print(f"\n{counts}. The table is in {result.dir / 'results.csv'}")
    if result.not_comparable:
        out.print(result.not_comparable)
    if result.best_command:
        out.print(f"This repeats the best trial:\n{result.best_command}")
