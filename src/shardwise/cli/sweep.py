import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from shardwise.cli.common import DryRun, Fresh, Settings, err, out, split_settings
from shardwise.errors import Interrupted

if TYPE_CHECKING:
    from shardwise.api.sweep import SweepStatus

Multirun = Annotated[bool, typer.Option("--multirun", "-m", help="Sweep over values written a,b; see `sweep`.")]
Submit = Annotated[bool, typer.Option("--submit", help="Queue the trials as a SLURM job array, and return.")]


def sweep(settings: Settings = None, submit: Submit = False, dry_run: DryRun = False, fresh: Fresh = False) -> None:
    """Run many trials and rank them: key=a,b or range(1,5), or at random with sweep.trials=N."""
    from shardwise.config.sweep import compose_sweep

    spec = compose_sweep(*split_settings(settings))

    from shardwise.api import sweep as api

    with exit_when_interrupted():
        result = api.sweep(spec, submit=submit, dry_run=dry_run, fresh=fresh)
    if result.job_ids:
        for job_id in result.job_ids:
            out.print(f"Submitted job array {job_id}")
        err.print(f"Follow it with: {shlex.join(['shardwise', 'status', str(result.dir)])}")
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


@contextmanager
def exit_when_interrupted() -> Iterator[None]:
    try:
        yield
    except Interrupted as interrupted:
        err.print(str(interrupted))
        raise typer.Exit(128 + interrupted.signal) from None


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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    out.print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))

    for trial in result.trials:
        if trial.error:
            out.print(f"\n{trial.dir.name} {trial.state}: {trial.error}" + (f"\nLog: {trial.log}" if trial.log else ""))
    counts = ", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in result.trials).items())
    out.print(f"\n{counts}. The table is in {result.dir / 'results.csv'}")
    if result.not_comparable:
        out.print(result.not_comparable)
    if result.best_command:
        out.print(f"This repeats the best trial:\n{result.best_command}")
