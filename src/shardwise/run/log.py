"""How a launch's processes talk to the user: in its log, and through a file that a waiting command passes on."""

import json
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardwise.files import new_lines

MARK = "[shardwise]"
MESSAGES_VARIABLE = "SHARDWISE_MESSAGES"  # that file
PROGRESS = {"is_progress": True}  # the `extra` of a message that a progress bar makes needless


class Message(NamedTuple):
    level: int
    text: str
    is_progress: bool = False


class LogFormatter(logging.Formatter):
    """Marks our lines among those of the libraries."""

    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return f"{MARK} {level}{_one_line(record)}"


class _ToTheCommand(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # the verdict tells of those
            message = Message(record.levelno, _one_line(record), getattr(record, "is_progress", False))
            with suppress(OSError), Path(os.environ[MESSAGES_VARIABLE]).open("a") as file:
                file.write(json.dumps(message) + "\n")


class Messages:
    """The command's end of that file."""

    def __init__(self, path: Path) -> None:
        self.path, self._position = path, 0

    def new(self) -> list[Message]:
        lines, messages = list(new_lines(self.path, self._position)), []
        self._position += sum(map(len, lines))
        for line in lines:
            with suppress(ValueError, TypeError):  # on NFS, two nodes that append at once can tear a line
                messages.append(Message(*json.loads(line)))
        return messages


def log_to_stdout(level: int = logging.INFO) -> None:
    logger, handler = logging.getLogger("shardwise"), logging.StreamHandler(sys.stdout)
    handler.setFormatter(LogFormatter())
    logger.handlers = [handler, _ToTheCommand()] if MESSAGES_VARIABLE in os.environ else [handler]
    logger.setLevel(level)
    logger.propagate = False


def _one_line(record: logging.LogRecord) -> str:
    return " ".join(record.getMessage().splitlines())
