"""`shardwise evaluate`."""

from typing import Annotated

import typer

from shardwise.cli.common import After, AsJson, Best, ConfigDirs, err, exit_when_interrupted, out, print_json
from shardwise.cli.completion import complete_settings
from shardwise.cli.summaries import print_comparison, shown


def evaluate(
    target: Annotated[str, typer.Argument(metavar="RUN|MODEL", help="A run folder, a model or an adapter.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[key=value ...]",
            help="Such as eval.generate=200, eval.metric=number or data.eval_path=FILE.",
            autocompletion=complete_settings,
        ),
    ] = None,
    step: Annotated[int | None, typer.Option(min=0, help="The checkpoint's step. Default: the newest.")] = None,
    best: Best = False,
    submit: Annotated[bool, typer.Option("--submit", help="Queue it as a SLURM job, and return.")] = False,
    as_json: AsJson = False,
    config_dirs: ConfigDirs = None,
    after: After = None,
) -> None:
    """Score the base and the tuned model on held-out data."""
    from shardwise.commands import evaluate as api

    target, settings, config_dirs = target.removeprefix("model="), settings or [], config_dirs or []
    with exit_when_interrupted():
        result = api.evaluate(
            target, settings, step=step, best=best, submit=submit, config_dirs=config_dirs, after=after
        )
    if not isinstance(result, api.Queued):
        print_json(result.as_json()) if as_json else print_comparison(result)
        return
    if as_json:
        print_json({"job_id": result.job_id, "dir": str(result.folder)})
    else:
        out.print(f"Submitted job {result.job_id}")
    if after:
        err.print(f"It starts when {after} has finished.")
    err.print(f"When it has ended, the same command prints the scores. Its log is in {shown(result.folder / 'logs')}")
