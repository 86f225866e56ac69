"""Arguments and printing that the commands share."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from shardwise.cli.completion import complete_settings
from shardwise.errors import Interrupted, UserError

if TYPE_CHECKING:
    from shardwise.config import Config
    from shardwise.config.recipes import Recipe
    from shardwise.config.sweep import Sweep


def _usable(run: Path | None) -> Path | None:
    from shardwise.config.schema.types import path_problem

    if run and (problem := path_problem(run)):
        raise UserError(f"RUN cannot be used: {problem}.")
    return run


Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE] [key=value ...]",
        help="A shipped recipe, your YAML file or a run's config.yaml, then settings that win over it.",
        show_default=False,
        autocompletion=complete_settings,
    ),
]
ConfigDirs = Annotated[
    list[Path] | None,
    typer.Option("--config-dir", metavar="DIR", help="A folder of your own recipes and choices; may be repeated."),
]
Cfg = Annotated[bool, typer.Option("--cfg", help="Print the composed config as YAML, and do nothing else.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False, callback=_usable)]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Write the config and launch files, and start nothing.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Do not resume an existing run: move it aside and start again.")]
After = Annotated[
    Path | None,
    typer.Option(metavar="RUN", help="Queue it under SLURM, to start when that run has finished.", callback=_usable),
]
Best = Annotated[bool, typer.Option("--best", help="Take the best evaluated step's model, from best/.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Markup is off, since what is printed holds users' text.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def split_settings(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """The recipe, if the first argument is one, and the overrides."""
    from shardwise.config.overrides import is_override

    first, *rest = arguments or [""]
    if first and (not is_override(first) or os.path.isfile(first)):  # noqa: PTH113 (pathlib raises on a long name)
        return first, rest
    return None, arguments or []


def read_settings(arguments: list[str] | None, config_dirs: list[Path] | None, cfg: bool) -> tuple["Recipe", list[str]]:
    from shardwise.config.recipes import read_recipe

    words = [word for word in arguments or [] if not (cfg and word == "job")]  # Hydra's own flag is `--cfg job`
    name, overrides = split_settings(words)
    return read_recipe(name, config_dirs or ()), overrides


def compose_or_print(
    arguments: list[str] | None, config_dirs: list[Path] | None, cfg: bool, after: Path | None = None
) -> "Config":
    from shardwise.config import compose

    config = compose(*read_settings(arguments, config_dirs, cfg), after)
    if cfg:
        exit_with_recipe(config.settings())
    return config


def exit_with_recipe(settings: Mapping[str, Any], sweep: "Sweep | None" = None) -> NoReturn:
    """What `--cfg` prints can be read again as a recipe. Of a sweep, it is the first trial's."""
    from shardwise.config.interpolation import escaped
    from shardwise.config.text import dump_yaml, nest

    if sweep:
        print(f"# The first of {len(sweep.trials):,} trials:")
        print("".join(f"# - {json.dumps(trial.overrides)}\n" for trial in sweep.trials), end="")
    print(dump_yaml(nest({key: escaped(key, value) for key, value in settings.items()})), end="")
    raise typer.Exit


def print_json(value: Any) -> None:
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)  # JSON has no NaN
    print(json.dumps(finite, indent=2, ensure_ascii=False))


def print_table(rows: Sequence[Sequence[str | Text]], right_aligned: Collection[int] = ()) -> None:
    """Aligned by hand: a rich table would cut cells short in a narrow terminal or a log."""
    table = [[Text.assemble(cell) for cell in row] for row in rows]
    for index, column in enumerate(zip(*table, strict=True)):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("right" if index in right_aligned else "left", width)
    for row in table:
        line = Text("  ").join(row)
        line.rstrip()
        out.print(line)


@contextmanager
def exit_when_interrupted() -> Iterator[None]:
    try:
        yield
    except Interrupted as interrupted:
        err.print(str(interrupted))
        raise typer.Exit(128 + interrupted.signal) from None
