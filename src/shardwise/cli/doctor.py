"""`shardwise doctor`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardwise.cli.common import (
    AsJson,
    Cfg,
    ConfigDirs,
    Settings,
    compose_or_print,
    exit_when_interrupted,
    out,
    print_json,
)
from shardwise.errors import Interrupted

if TYPE_CHECKING:
    from shardwise.doctor import Finding

_STYLES = {"ok": "green", "absent": "dim", "warning": "yellow", "failed": "bold red"}
_STATUS_WIDTH, _TOPIC_WIDTH, _CASE_WIDTH = 9, 16, 75


def doctor(
    settings: Settings = None,
    measure: Annotated[bool, typer.Option("--measure", help="Also measure this machine's devices.")] = False,
    train: Annotated[
        bool, typer.Option("--train", help="Also train a tiny model under every strategy, against a plain reference.")
    ] = False,
    output: Annotated[Path | None, typer.Option(help="Where to write the measured hardware sheet.")] = None,
    as_json: AsJson = False,
    config_dirs: ConfigDirs = None,
    cfg: Cfg = False,
) -> None:
    """Find what is wrong with this machine or a cluster. With cluster=..., a short job tests and measures the nodes."""
    config = compose_or_print(settings, config_dirs, cfg)

    from shardwise import doctor as api

    findings, in_table = [], False
    with exit_when_interrupted(), closing(api.doctor(config, measure=measure, sheet=output, train=train)) as coming:
        try:
            for finding in coming:
                findings.append(finding)
                was_in_table, in_table = in_table, isinstance(finding, api.CaseFinding)
                if not as_json:
                    if in_table != was_in_table:
                        out.print(_heading() if in_table else "", style="bold")
                    _print(finding, in_table)
        except Interrupted:
            _print_json(findings, as_json)
            raise
    _print_json(findings, as_json)
    if any(finding.status == "failed" for finding in findings):
        raise typer.Exit(1)


def _heading() -> str:
    return f"\n{'':<{_STATUS_WIDTH}}{'Case':<{_CASE_WIDTH}} Difference from the reference"


def _print(finding: "Finding", in_table: bool) -> None:
    out.print(f"{finding.status:<{_STATUS_WIDTH}}", style=_STYLES[finding.status], end="")
    out.print(f"{finding.topic:<{_CASE_WIDTH if in_table else _TOPIC_WIDTH}} {finding.detail}")
    if finding.fix:
        indent = _STATUS_WIDTH + (2 if in_table else _TOPIC_WIDTH + 1)
        out.print(" " * indent + finding.fix, style="bold" if finding.is_problem else "dim")


def _print_json(findings: list["Finding"], as_json: bool) -> None:
    if as_json:
        print_json([finding._asdict() for finding in findings])
