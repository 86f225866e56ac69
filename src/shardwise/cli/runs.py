"""The commands that take a run folder."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from shardwise.cli.common import AsJson, Best, RunArgument, err, out, print_json
from shardwise.cli.summaries import print_outcome, print_runs, print_status, print_sweep
from shardwise.errors import RunError


def status(run: RunArgument, as_json: AsJson = False) -> None:
    """Show a run's progress and scores, or rank a sweep's trials."""
    from shardwise.commands import status as api
    from shardwise.sweep.index import is_sweep
    from shardwise.sweep.results import sweep_status

    if is_sweep(run):
        ranked = sweep_status(run)
        print(ranked.model_dump_json(indent=2)) if as_json else print_sweep(ranked)
    else:
        result = api.status(run)
        print(result.model_dump_json(indent=2)) if as_json else print_status(result)


def list_runs(
    folder: Annotated[Path, typer.Argument(help="Where to look, at any depth.")] = Path("runs"),
    as_json: AsJson = False,
) -> None:
    """Show every run under a folder, the latest last."""
    from shardwise.commands import listing as api

    runs = api.list_runs(folder)
    print_json([run.model_dump(mode="json") for run in runs]) if as_json else print_runs(runs, folder)


def logs(
    run: RunArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run has ended.")] = False,
) -> None:
    """Print a run's logs, across its launches and requeues."""
    from shardwise.commands import status as api
    from shardwise.commands.logs import read_logs

    latest = None
    for path, piece in read_logs(run, follow):
        if path != latest:
            err.print(f"==> {(latest := path)}", style="dim")
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()
    if follow and (result := api.status(run)).state == "failed":
        raise RunError(result.error or "The run has failed.")
    if not latest:
        err.print(f"There is no log: the run is {api.status(run).state}.")


def stop(run: RunArgument) -> None:
    """Stop a run or a sweep, so that it can be resumed. It finishes its step, saves, and leaves the queue."""
    from shardwise.commands import stop as api
    from shardwise.sweep.index import is_sweep
    from shardwise.sweep.results import stop_sweep

    print_sweep(stop_sweep(run)) if is_sweep(run) else print_outcome(api.stop(run))


def report(
    run: RunArgument,
    output: Annotated[Path | None, typer.Option(help="Where to write. Default: report.html in the folder.")] = None,
) -> None:
    """Write one HTML page about a run or a sweep. Its path is printed."""
    from shardwise.commands.status import report_run
    from shardwise.sweep.index import is_sweep
    from shardwise.sweep.results import report_sweep

    out.print(str(report_sweep(run, output) if is_sweep(run) else report_run(run, output)))


def export(
    run: RunArgument,
    merge: Annotated[bool, typer.Option("--merge", help="Merge the LoRA adapters into the base model.")] = False,
    step: Annotated[int | None, typer.Option(help="The checkpoint's step. Default: the newest.")] = None,
    best: Best = False,
    output: Annotated[Path | None, typer.Option(help="Where to write. Default: in the run folder.")] = None,
    dtype: Annotated[
        Literal["bf16", "fp16", "fp32"] | None,
        typer.Option(help="Of the weights. Default: fp32 for adapters, and otherwise what the run computed in."),
    ] = None,
) -> None:
    """Build a Hugging Face folder from a checkpoint. Its path is printed."""
    from shardwise.checkpoint import export as api

    out.print(str(api.export(run, merge=merge, step=step, best=best, output=output, dtype=dtype)))


def chat(
    run: RunArgument,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="Answer this, and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt. Default: the run's data.system.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the most likely token each time.")] = 0,
    base: Annotated[bool, typer.Option("--base", help="Talk to the model as it was before training.")] = False,
    best: Best = False,
) -> None:
    """Talk to a run's model, with the template it was trained on."""
    from shardwise.commands.chat import Chat

    conversation = Chat(run, system=system, base=base, best=best)
    for text in _typed_lines() if prompt is None else [prompt]:
        if prompt is None and text == "/new":
            conversation.reset()
            continue
        try:
            conversation.say(text, max_tokens, temperature, on_text=lambda piece: print(piece, end="", flush=True))
        except KeyboardInterrupt:  # at a terminal it ends the reply, not the conversation
            if prompt is not None or not sys.stdin.isatty():
                raise
        print()


def _typed_lines() -> Iterator[str]:
    if at_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        err.print("/new forgets the conversation, and Ctrl-D ends it.", style="dim")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if text := input("> " if at_terminal else "").strip():
                yield text
