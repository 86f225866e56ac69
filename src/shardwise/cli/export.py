from pathlib import Path
from typing import Annotated, Literal

import typer

from shardwise.cli.common import RunArgument, out


def export(
    run: RunArgument,
    merge: Annotated[bool, typer.Option("--merge", help="Fold the adapters into the base model.")] = False,
    step: Annotated[int | None, typer.Option(help="The checkpoint's step. Default: the newest.")] = None,
    output: Annotated[Path | None, typer.Option(help="Where to write. Default: in the run folder.")] = None,
    dtype: Annotated[
        Literal["bf16", "fp16", "fp32"] | None,
        typer.Option(help="Of the weights. Default: fp32 for adapters and fp32 runs, and otherwise bf16."),
    ] = None,
) -> None:
    """Build a Hugging Face folder from a checkpoint, and print its path."""
    from shardwise.api import export as api

    out.print(str(api.export(run, merge=merge, step=step, output=output, dtype=dtype)))
