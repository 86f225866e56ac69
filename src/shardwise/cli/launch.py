"""`shardwise launch`."""

import shlex
import textwrap
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shardwise.cli.common import (
    After,
    Cfg,
    ConfigDirs,
    DryRun,
    Fresh,
    Settings,
    err,
    exit_when_interrupted,
    exit_with_recipe,
    out,
    read_settings,
)
from shardwise.cli.summaries import print_outcome, print_started_sweep, print_submitted
from shardwise.errors import NO_SWEEP_AFTER, UserError

_ARGUMENTS = "shardwise.arguments"


class LaunchCommand(TyperCommand):
    """Takes the script's arguments away first, since the parser drops `--` and would mix them with the settings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_ARGUMENTS] = args[end + 1 :]
        flags = {flag for parameter in self.get_params(ctx) for flag in parameter.opts}
        unknown = [word for word in args[:end] if word.startswith("-") and word.partition("=")[0] not in flags]
        if unknown and not ctx.resilient_parsing:
            raise UserError(f"`launch` has no option {unknown[0]}. The script's own arguments go after `--`.")
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGUMENTS]"]


def launch(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="Your Accelerate, Trainer or TRL script.")],
    settings: Settings = None,
    submit: Annotated[bool, typer.Option("--submit", help="Queue it as a SLURM job, and return.")] = False,
    dry_run: DryRun = False,
    fresh: Fresh = False,
    multirun: Annotated[
        bool, typer.Option("--multirun", "-m", help="Run it for each of the values written a,b.")
    ] = False,
    config_dirs: ConfigDirs = None,
    cfg: Cfg = False,
    after: After = None,
) -> None:
    """Run your own script with a strategy, an offload and a cluster."""
    from shardwise.commands.launch.settings import compose_script, compose_script_sweep, heeded_settings, user_script

    own = user_script(script, context.meta[_ARGUMENTS])
    submit = submit or after is not None
    if multirun and after:
        raise UserError(NO_SWEEP_AFTER)
    if multirun:
        spec = compose_script_sweep(own, *read_settings(settings, config_dirs, cfg))
        if cfg:
            exit_with_recipe(heeded_settings(spec.trials[0].config.settings()), spec)

        from shardwise.sweep.scripts import sweep_script

        with exit_when_interrupted():
            print_started_sweep(spec, sweep_script(own, spec, submit=submit, dry_run=dry_run, fresh=fresh), dry_run)
        return
    config = compose_script(own, *read_settings(settings, config_dirs, cfg))
    if cfg:
        exit_with_recipe(heeded_settings(config.settings()))

    from shardwise.commands import launch as api

    with exit_when_interrupted():
        result = api.launch(own, config, submit=submit, dry_run=dry_run, fresh=fresh, after=after)
    if result.script and dry_run:
        err.print(f"Nothing was {'submitted. This submits' if submit else 'started. This starts'} it:")
        per_node = ["NODE_RANK", "HEAD_ADDRESS"] if config.cluster.nodes > 1 and not submit else []
        out.print(shlex.join(["sbatch" if submit else "bash", str(result.script), *per_node]))
        out.print(textwrap.indent(f"That stands for this, with each node's rank and address:\n{result.by_hand}", "# "))
    elif result.script and submit:
        print_submitted(result)
    else:
        print_outcome(result)
