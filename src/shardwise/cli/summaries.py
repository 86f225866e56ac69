"""Prints where a run or a sweep stands."""

import shlex
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.text import Text

from shardwise.cli.common import err, out, print_table
from shardwise.files import typed_path
from shardwise.units import format_clock

if TYPE_CHECKING:
    from shardwise.commands.status import RunStatus
    from shardwise.config.sweep import Sweep
    from shardwise.evaluation.scores import Comparison
    from shardwise.sweep.results import SweepStatus, TrialStatus


def shown(path: str | Path | None) -> str:
    """From the working folder, if it lies under that. JSON has whole paths."""
    with suppress(OSError, ValueError):
        if path and (inside := Path(path).relative_to(Path.cwd())).parts and inside.parts[0][0] not in "-~":
            return str(inside)
    return str(path or "")


def _command(name: str, path: Path) -> str:
    return shlex.join(["shardwise", name, shown(path)])


def print_status(result: "RunStatus") -> None:
    unfinished = result.state != "finished" and result.seconds_left is not None
    rows = {
        "state": result.state,
        "reason": result.user_script and result.state == "stopped" and _why_stopped(result),
        "script": result.user_script and result.user_script.command,
        "cut": result.cut_at and f"by halving, at step {result.cut_at}. To resume it: {_resuming_command(result)}",
        "error": result.error,
        "after": shown(result.after),
        "job": _describe_job(result),
        "log": shown(result.log) if result.state != "finished" or result.user_script else None,
        "step": None if result.user_script else f"{result.step} of {result.total_steps}",
        "loss": None if result.loss is None else f"{result.loss:.4f}",
        "eval_loss": None if result.eval_loss is None else f"{result.eval_loss:.4f}",
        "best": _describe_best(result),
        "tokens/s": result.tokens_per_s and f"{result.tokens_per_s:,.0f}",
        "time left": format_clock(result.seconds_left or 0) if unfinished else None,
        "checkpoint": result.checkpoint_step and f"step {result.checkpoint_step}",
        "model": shown(result.model_dir),
    }
    for label, value in rows.items():
        if value:
            out.print(f"{label:<12}{value}")
    _print_comparisons(result)


def _print_comparisons(result: "RunStatus") -> None:
    for comparison in result.comparisons:
        out.print(f"\nScores on {', '.join(comparison.sets)}:")
        _print_scores(comparison)
    if result.comparisons:
        _print_notes(result.comparisons)


def print_runs(runs: list["RunStatus"], folder: Path) -> None:
    if not runs:
        err.print(f"There is no run under {folder}.")
        return
    rows, top = [["run", "state", "step", "loss", "eval_loss", "time left", "job"]], typed_path(folder)
    for run in runs:
        losses = ("" if loss is None else f"{loss:.4f}" for loss in (run.loss, run.eval_loss))
        left = format_clock(run.seconds_left) if run.seconds_left and run.state != "finished" else ""
        step = f"{run.step}/{run.total_steps}" if run.total_steps else ""
        job = (_describe_job(run) or "") + (f", after {Path(run.after).name}" if run.job and run.after else "")
        rows.append([str(folder / run.dir.relative_to(top)), run.standing, step, *losses, left, job])
    print_table(rows, right_aligned=[2, 3, 4, 5])
    err.print(", ".join(f"{count} {state}" for state, count in Counter(run.standing for run in runs).items()))


def _why_stopped(result: "RunStatus") -> str | None:
    return result.launches[-1].reason if result.launches else None


def _describe_best(result: "RunStatus") -> str | None:
    if result.best_step is None:
        return None
    score = "" if result.best_score is None else f", with {result.select} {result.best_score:.4f}"
    return f"step {result.best_step or '0 (the base model)'}{score}, in {shown(result.best_dir)}"


def _resuming_command(trial: "RunStatus | TrialStatus") -> str:
    return _command("submit" if trial.job_id else "train", trial.dir / "config.yaml")


def print_comparison(comparison: "Comparison") -> None:
    _print_scores(comparison)
    _print_notes([comparison])


def _print_scores(comparison: "Comparison") -> None:
    heading, *rows = comparison.table()
    print_table([[Text(cell, "bold") for cell in heading], *rows], right_aligned=[1])
    if comparison.predictions:
        out.print(f"Every answer is in {shown(comparison.predictions)}, and in the .csv beside it.")


def _print_notes(comparisons: list["Comparison"]) -> None:
    notes = dict.fromkeys(note for comparison in comparisons for note in comparison.notes)
    for note in ("In brackets: 95% intervals.", *notes):
        out.print(note, style="dim")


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
    if result.user_script and result.state in ("finished", "stopped"):
        from shardwise.run.folder import RunFolder

        out.print(f"{RunFolder(result.dir).outcome()} Its logs are in {shown(result.dir / 'logs')}")
    elif result.state == "finished":
        if result.step < result.total_steps:
            out.print(f"eval.patience ended the run before its {result.total_steps} steps.")
        out.print(f"Finished after {result.step} steps. The model is in {shown(result.model_dir)}")
        if result.best_step not in (None, result.step):
            out.print(f"The best is that of {_describe_best(result)}")
        _print_comparisons(result)
    elif result.state == "stopped":
        out.print(f"Stopped, with step {result.step} of {result.total_steps} saved. The same command resumes the run.")
    else:
        print_status(result)


def print_submitted(result: "RunStatus") -> None:
    out.print(f"Submitted job {result.job_id}")
    if result.after:
        err.print(f"It waits for {shown(result.after)} to finish, and then queues the real job.")
    err.print(f"Follow it with: {_command('status', result.dir)}")


def print_started_sweep(spec: "Sweep", result: "SweepStatus", dry_run: bool) -> None:
    """What a command says that has started one. It exits 1 if one of its own trials has failed."""
    if result.job_ids:
        for job_id in result.job_ids:
            out.print(f"Submitted job array {job_id}")
        err.print(f"Follow it with: {_command('status', result.dir)}")
    elif result.scripts:
        err.print("Nothing was submitted. This submits it:")
        for script in result.scripts:
            out.print(shlex.join(["sbatch", str(script)]))
    else:
        print_sweep(result)
        if dry_run:
            err.print("Nothing was started.")
        elif {trial.name for trial in spec.trials} & {t.dir.name for t in result.trials if t.state == "failed"}:
            raise typer.Exit(1)


def _sweep_rows(result: "SweepStatus") -> list[list[str]]:
    """The columns before the keys, with their headings."""
    if any(trial.user_script for trial in result.trials):  # whose losses are its own affair
        times = ["" if trial.seconds is None else format_clock(trial.seconds) for trial in result.trials]
        return [["state", "time"], *([trial.state, time] for trial, time in zip(result.trials, times, strict=True))]
    rows = [["rank", result.metric, "best_step", "state", "step"]]
    for trial in result.trials:
        score = "" if trial.score is None else f"{trial.score:.4f}"
        best = "" if trial.best_step is None else str(trial.best_step)
        step = f"{trial.step}/{trial.total_steps}" if trial.total_steps else ""
        rows.append([str(trial.rank or ""), score, best, trial.standing, step])
    has_best = any(trial.best_step is not None for trial in result.trials)
    return rows if has_best else [row[:2] + row[3:] for row in rows]


def print_sweep(result: "SweepStatus") -> None:
    keys, (heading, *rows) = result.keys, _sweep_rows(result)
    for row, trial in zip(rows, result.trials, strict=True):
        row += [*(" ".join(trial.overrides.get(key, "").split()) for key in keys), trial.dir.name]
    print_table([[*heading, *keys, "trial"], *rows])

    for trial in result.trials:
        if trial.error:
            out.print(
                f"\n{trial.dir.name} {trial.state}: {trial.error}" + (f"\nLog: {shown(trial.log)}" if trial.log else "")
            )
    counts = ", ".join(f"{count} {state}" for state, count in Counter(t.standing for t in result.trials).items())
    out.print(f"\n{counts}. The table is in {shown(result.dir / 'results.csv')}")
    if cut := next((trial for trial in result.trials if trial.cut_at), None):
        out.print(f"Halving has cut the weaker trials. Any of them can be resumed by itself:\n{_resuming_command(cut)}")
    if result.not_comparable:
        out.print(result.not_comparable)
    if result.best_command:
        out.print(f"This repeats the best trial:\n{result.best_command}")
