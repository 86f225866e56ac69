"""What the sections of the schema are made of. Values arrive as the text that the user typed."""

import glob
import os
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from shardwise.config.brackets import QUOTE_THE_ITEMS, parse_brackets
from shardwise.config.text import is_text
from shardwise.files import typed_path
from shardwise.spec.tables import METHODS, OFFLOAD_STRATEGIES, PRECISIONS, STRATEGIES

MOST_COUNT = 10**15  # of steps, examples or tokens: a float still holds it exactly
MOST_DEVICES_PER_NODE = 2**14

_MOST_NAME_BYTES = 255
_MOST_PATH_BYTES = 3800  # the system's 4,096, less room for the names inside a run

# The start of `[ -f x ]`, `[[ $a == b ]]` and the like.
_SHELL_TEST = re.compile(
    r'\[(\[)? +(?=(!|-[a-zA-Z]|[^\s,]+ +([=!]=?|=~|-[a-z]{2})) |"\$[^",]*" +\]).* \](?(1)\])', re.S
)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __hash__(self) -> int:
        """Also with a list in it, so that any section can be a cache's key."""
        return hash(self.model_dump_json())


def absolute(path: str) -> str:
    if not path:
        raise ValueError("a path cannot be empty")
    if problem := path_problem(path):
        raise ValueError(problem)
    return str(typed_path(path))


def own_function(text: str, built_in: Iterable[str]) -> str:
    """`FILE.py:NAME`, with the file's path made absolute."""
    file, _, name = text.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise ValueError(f"choose from {', '.join(built_in)}, or name your own function as FILE.py:NAME")
    return f"{absolute(file)}:{name}"


def path_problem(path: str | os.PathLike[str]) -> str | None:
    """Why a run could not use it, or not record it."""
    if not is_text(whole := str(typed_path(os.fspath(path)))):
        return f"the path {whole!a} is not UTF-8 text; rename it"
    if max(len(name.encode()) for name in whole.split("/")) > _MOST_NAME_BYTES:
        return f"a name in the path is longer than {_MOST_NAME_BYTES} bytes; use a shorter one"
    if len(whole.encode()) > _MOST_PATH_BYTES:
        return f"the path is longer than {_MOST_PATH_BYTES:,} bytes; use a shorter one"
    return None


def is_on_disk(path: str) -> bool:
    """Whether a file, a folder or a glob names something that exists."""
    path = os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if len(path) > _MOST_PATH_BYTES:
        return False
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH110, PTH207


def absolute_unless_hub_id(name: str) -> str:
    return absolute(name) if not name or name.startswith(("/", ".", "~")) or is_on_disk(name) else name


def _lines(value: Any) -> Any:
    value = parse_brackets(value, of_text=True)
    if isinstance(value, list) and not all(isinstance(item, str) for item in value):
        raise ValueError(f"each item must be text. {QUOTE_THE_ITEMS}")
    return [value] if isinstance(value, str) else value or []


def _shell_lines(value: Any) -> Any:
    return [value] if isinstance(value, str) and _SHELL_TEST.match(value) else _lines(value)


def listed(value: Any) -> Any:
    value = parse_brackets(value)
    return value.replace(",", " ").split() if isinstance(value, str) else value


LocalPath = Annotated[str, AfterValidator(absolute)]
PathOrHubId = Annotated[str, AfterValidator(absolute_unless_hub_id)]
Lines = Annotated[list[str], BeforeValidator(_lines)]
ShellLines = Annotated[list[str], BeforeValidator(_shell_lines)]
Names = Annotated[list[str], BeforeValidator(listed)]
Variables = Annotated[dict[str, str], BeforeValidator(parse_brackets)]


if TYPE_CHECKING:
    StrategyName = str
    OffloadName = str
    PrecisionName = str
    MethodName = str
else:
    StrategyName = Literal[("auto", *STRATEGIES)]
    OffloadName = Literal[("none", *OFFLOAD_STRATEGIES)]
    PrecisionName = Literal[("auto", *PRECISIONS)]
    MethodName = Literal[tuple(METHODS)]
