"""`report.html`: one page that needs no network and no other file."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from shardwise.errors import UserError
from shardwise.files import typed_path, write_atomically
from shardwise.run.folder import RunFolder
from shardwise.run.metrics import last_steps
from shardwise.run.state import now
from shardwise.units import format_measured

log = logging.getLogger(__name__)

NAME = "report.html"

# Every page that any version wrote begins like this.
_HEAD = re.compile(
    r"<!doctype html>.*content=\"default-src 'none';[^<]*<title>[^<]* · Shardwise</title>".encode(), re.S
)
_HEAD_BYTES = 4096


def write_report(folder: RunFolder) -> None:
    """For the end of a launch, so it never raises. A run with no steps gets none."""
    try:
        if last_steps(folder.metrics_file, 1):
            from shardwise.report.run_page import run_page  # matplotlib takes a second

            write_page(folder.path / NAME, run_page(folder, folder.state()))
    except Exception as error:
        log.warning("%s was not written: %s", NAME, error)


def write_page(target: Path, page: str) -> None:
    if os.path.lexists(target) and not is_report(target):
        raise UserError(
            f"{target} exists and is not a Shardwise report, so it is left as it is. "
            "Move it, or choose another place with `shardwise report --output`."
        )
    write_atomically(target.resolve(), page)  # a link to an earlier report stays a link


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _HEAD.match(file.read(_HEAD_BYTES)) is not None


def publish_page(page: str, run: str | Path, output: Path | None) -> Path:
    """In the folder of a run or a sweep, or at `output`. Returns the page's path."""
    target = typed_path(output or run)
    try:
        target = target / NAME if target.is_dir() else target
        write_page(target, page)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another place with --output.") from None
    return target


def render(name: str, /, **values: Any) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"duration": format_measured, "percent": "{:.1%}".format, "count": "{:,.0f}".format}
    return templates.get_template(f"{name}.html.j2").render(written=now(), **values)
