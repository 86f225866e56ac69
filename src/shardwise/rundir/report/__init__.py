"""`report.html`: one page that needs no network and no other file."""

import logging
import os
import re
from pathlib import Path

from shardwise.errors import UserError
from shardwise.files import write_atomically
from shardwise.rundir.folder import RunFolder
from shardwise.rundir.metrics import last_steps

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
            from shardwise.rundir.report.run import run_page  # matplotlib takes a second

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
