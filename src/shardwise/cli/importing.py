"""`shardwise import`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from shardwise.cli.common import err
from shardwise.errors import UserError
from shardwise.files import write_atomically


def import_config(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="An Axolotl, LLaMA-Factory or TRL YAML, an Accelerate config or a DeepSpeed JSON."
        ),
    ],
    output: Annotated[
        Path | None, typer.Option(metavar="RECIPE", help="Write the recipe to this new file. Default: print it.")
    ] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="The devices in each node that it ran on.")] = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="The nodes that it ran on.")] = None,
    objective: Annotated[str | None, typer.Option(help="For TRL, its trainer: sft, dpo, orpo, simpo or kto.")] = None,
) -> None:
    """Turn another tool's config into a recipe. Every key is accounted for."""
    from shardwise.importers.render import recipe_text, summary
    from shardwise.importers.translate import translate

    if output and os.path.lexists(output):
        raise UserError(f"{output} exists already. Remove it, or give --output another name.")
    if output and not os.path.isdir(output.parent):  # noqa: PTH112 (pathlib raises on a long name)
        raise UserError(f"There is no folder {output.parent} for --output. Make it first.")
    draft = translate(file, devices, nodes, objective)
    write_atomically(output, recipe_text(draft)) if output else print(recipe_text(draft), end="")
    has_seen_warnings = not output and sys.stdout.isatty()  # as the recipe's comments
    err.print("\n".join(summary(draft)[: 1 if has_seen_warnings else None]))
    if output:
        err.print(f"Wrote {output}. Next: {shlex.join(['shardwise', 'plan', str(output)])}")
