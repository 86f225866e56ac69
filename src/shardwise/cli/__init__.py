"""Argument parsing and printing, nothing else."""

import errno
import gc
import io
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from shardwise.cli.common import err
from shardwise.cli.data import data
from shardwise.cli.doctor import doctor
from shardwise.cli.evaluate import evaluate
from shardwise.cli.importing import import_config
from shardwise.cli.launch import LaunchCommand, launch
from shardwise.cli.plan import plan
from shardwise.cli.runs import chat, export, list_runs, logs, report, status, stop
from shardwise.cli.training import recipes, submit, sweep, train
from shardwise.errors import RunError, UserError

_FAULTS = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.ESTALE)  # of a disk, and not of the input

app = typer.Typer(
    help="Fine-tune Llama- and Mistral-class models with one command.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: list[Callable[..., None]] = [train, submit, sweep, plan, data, status, list_runs, logs, stop]
_COMMANDS += [evaluate, report, export, chat, recipes, doctor]
for command in _COMMANDS:
    app.command("list" if command is list_runs else None)(command)
app.command(cls=LaunchCommand)(launch)
app.command("import")(import_config)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"shardwise {version('shardwise')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


class _PrintToStderr(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()  # every trial of a sweep would repeat it

    def emit(self, record: logging.LogRecord) -> None:
        message, warning = record.getMessage(), record.levelno >= logging.WARNING
        if message not in self._said:
            self._said.add(message)
            with suppress(OSError, SystemExit):  # a closed terminal or pipe is no reason to end a run
                err.print(f"Warning: {message}" if warning else message, style="yellow" if warning else "")


def main() -> None:
    gc.set_threshold(100_000)  # or a third of each command's imports goes to searching their objects for garbage
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # users' text may hold anything
    logger = logging.getLogger("shardwise")
    logger.setLevel(logging.INFO)
    logger.addHandler(_PrintToStderr())
    logger.propagate = False
    try:
        app(prog_name="shardwise")
    except (UserError, RunError) as error:
        err.print(f"Error: {error}", style="red")
        sys.exit(2 if isinstance(error, UserError) else 1)
    except OSError as error:
        if error.filename is None:
            raise
        name = error.filename2 or error.filename  # of a rename, the target
        err.print(f"Error: Cannot use {name}: {error.strerror}. Mend that, or use another path.", style="red")
        sys.exit(1 if error.errno in _FAULTS else 2)
