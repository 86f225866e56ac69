"""The commands that start runs."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardwise.cli.common import (
    After,
    Cfg,
    ConfigDirs,
    DryRun,
    Fresh,
    Settings,
    compose_or_print,
    err,
    exit_when_interrupted,
    exit_with_recipe,
    out,
    read_settings,
)
from shardwise.cli.completion import complete_recipe
from shardwise.cli.summaries import print_outcome, print_started_sweep, print_submitted
from shardwise.errors import NO_SWEEP_AFTER, UserError
from shardwise.units import format_clock

if TYPE_CHECKING:
    from shardwise.commands.status import RunStatus
    from shardwise.commands.train import OnProgress


Multirun = Annotated[bool, typer.Option("--multirun", "-m", help="Sweep over values written a,b; see `sweep`.")]
Submit = Annotated[bool, typer.Option("--submit", help="Queue the trials as a SLURM job array, and return.")]


def train(
    settings: Settings = None,
    dry_run: DryRun = False,
    fresh: Fresh = False,
    multirun: Multirun = False,
    config_dirs: ConfigDirs = None,
    cfg: Cfg = False,
) -> None:
    """Train on this machine, or resume a stopped run."""
    if multirun:
        sweep(settings, dry_run=dry_run, fresh=fresh, config_dirs=config_dirs, cfg=cfg)
        return
    config = compose_or_print(settings, config_dirs, cfg)

    from shardwise.commands import train as api

    with exit_when_interrupted(), _progress_bar() as progress:
        result = api.train(config, dry_run=dry_run, fresh=fresh, progress=progress)
    if not dry_run:
        print_outcome(result)
    elif result.script:
        err.print("Nothing was started. This runs `accelerate launch`:")
        per_node = ["NODE_RANK", "HEAD_ADDRESS"] if config.cluster.nodes > 1 else []
        out.print(shlex.join(["bash", str(result.script), *per_node]))


@contextmanager
def _progress_bar() -> Iterator["OnProgress | None"]:
    """None where there is no terminal, so that a log gets plain lines."""
    if not err.is_terminal:
        yield None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    bar = Progress(
        BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), console=err, refresh_per_second=2
    )
    task = bar.add_task("starting")

    def show(status: "RunStatus") -> None:
        bar.update(task, completed=status.step, total=status.total_steps)
        bar.start()
        if status.loss is not None:
            left = format_clock(status.seconds_left or 0)
            bar.update(task, description=f"loss {status.loss:.4f}  {status.tokens_per_s:,.0f} tokens/s  {left} left")

    try:
        yield show
    finally:
        bar.stop()


def submit(
    settings: Settings = None,
    dry_run: DryRun = False,
    fresh: Fresh = False,
    multirun: Multirun = False,
    config_dirs: ConfigDirs = None,
    cfg: Cfg = False,
    after: After = None,
) -> None:
    """Train as a SLURM job. It resumes after time limits, pre-emption and lost nodes."""
    if multirun and after:
        raise UserError(NO_SWEEP_AFTER)
    if multirun:
        sweep(settings, submit=True, dry_run=dry_run, fresh=fresh, config_dirs=config_dirs, cfg=cfg)
        return
    config = compose_or_print(settings, config_dirs, cfg, after)

    from shardwise.commands import submit as api

    result = api.submit(config, dry_run=dry_run, fresh=fresh, after=after)
    if not result.scripts:
        print_outcome(result)
    elif dry_run:
        err.print("Nothing was submitted. This submits it:")
        out.print(f"sbatch {_sbatch_arguments(result.scripts)}")
    else:
        print_submitted(result)


def _sbatch_arguments(scripts: list[Path], dependency: str = "afterok") -> str:
    """For the last script, behind those before it. The one that joins shards starts however their array has ended."""
    *before, script = scripts
    if not before:
        return shlex.quote(str(script))
    job_id = f"sbatch --parsable {_sbatch_arguments(before, 'afterany')} | cut -d';' -f1"  # with -M it is 61;name
    return f'--dependency={dependency}:"$({job_id})" {shlex.quote(str(script))}'


def sweep(
    settings: Settings = None,
    submit: Submit = False,
    dry_run: DryRun = False,
    fresh: Fresh = False,
    config_dirs: ConfigDirs = None,
    cfg: Cfg = False,
) -> None:
    """Run a hyperparameter search, and rank its trials. Write key=a,b or range(1,5), or sample with sweep.trials=N."""
    from shardwise.config.sweep import compose_sweep

    spec = compose_sweep(*read_settings(settings, config_dirs, cfg))
    if cfg:
        exit_with_recipe(spec.trials[0].config.settings(), spec)

    from shardwise.sweep import start as api

    with exit_when_interrupted():
        result = api.sweep(spec, submit=submit, dry_run=dry_run, fresh=fresh)
    print_started_sweep(spec, result, dry_run)


def recipes(
    name: Annotated[str | None, typer.Argument(help="Print this recipe.", autocompletion=complete_recipe)] = None,
    config_dirs: ConfigDirs = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Copy the recipe there, with the data that it names.")
    ] = None,
) -> None:
    """List the recipes, or print or copy one. With --config-dir, the choices that it adds are listed too."""
    from shardwise.config import recipes as api
    from shardwise.config.groups import SearchPath

    search = SearchPath.of(config_dirs or ())
    if output:
        from shardwise.commands.copy_recipe import copy_recipe

        print(*copy_recipe(name, search, output), sep="\n")
        return
    if name:
        print(api.recipe_text(api.find_recipe(name, search)), end="")
        return
    summaries = api.recipe_summaries(search)
    for recipe, summary in summaries.items():
        out.print(f"{recipe:<{max(map(len, summaries)) + 2}}{summary}".rstrip())
