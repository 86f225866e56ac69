"""What Tab offers. `shardwise --install-completion` sets the shell up."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import typer

if TYPE_CHECKING:
    from shardwise.config.groups import SearchPath


def complete_recipe(context: typer.Context, incomplete: str) -> list[str]:
    return [name for name in _search_path(context).files("") if name.startswith(incomplete)]


def complete_settings(context: typer.Context, incomplete: str) -> list[str]:
    """Offers nothing for a path, since the shell then completes it by itself."""
    values = _values_by_key(_search_path(context))
    values |= {f"+{key}": values[key] for key in values}  # as Hydra's users add a key or a group
    typed = list(context.params.get("settings") or [])
    # Bash makes three words of key=value, and the `=` under the cursor does not arrive here.
    if len(typed) > 1 and typed[-1] == "=":
        return values.get(typed[-2], [])
    if typed and typed[-1] in values and not incomplete:
        return values[typed[-1]]
    key, equals, _ = incomplete.partition("=")
    if equals:
        return [f"{key}={value}" for value in values.get(key, [])]
    if "/" in incomplete or incomplete.startswith(("~", ".")):
        return []
    keys = [f"{key}=" for key in values if key.startswith(incomplete) and (incomplete or key[0] != "+")]
    recipes = [] if typed else [*complete_recipe(context, incomplete), *_recipe_files(incomplete)]
    if len(keys) == 1 and not recipes:  # after a lone match the shell would add a space
        return [keys[0] + value for value in dict.fromkeys(["", *(values[keys[0][:-1]] or ["..."])])]
    return [*recipes, *keys]


def _recipe_files(incomplete: str) -> list[str]:
    return sorted(path.name for path in Path().glob("*.y*ml") if path.name.startswith(incomplete))


def _search_path(context: typer.Context) -> "SearchPath":
    from shardwise.config.groups import SearchPath

    typed = (os.path.expandvars(folder) for folder in context.params.get("config_dirs") or ())  # the shell has not yet
    return SearchPath.of(folder for folder in typed if Path(folder).expanduser().is_dir())


def _values_by_key(search: "SearchPath") -> dict[str, list[str]]:
    from shardwise.config.schema import schema_fields
    from shardwise.config.schema.run import TRACKERS
    from shardwise.spec.options import OPTIONS

    values = {key: list(_choices(field.annotation)) for key, field in schema_fields()}
    values |= {key: [] if option.numbers else ["true", "false"] for key, option in OPTIONS.items()}
    groups = {group: list(search.files(group)) for group in search.groups()}
    return groups | values | {"monitor.trackers": list(TRACKERS)}


def _choices(annotation: Any) -> Iterator[str]:
    if annotation is bool:
        yield from ("true", "false")
    elif get_origin(annotation) is Literal:
        yield from map(str, get_args(annotation))
    else:
        for member in get_args(annotation):
            yield from _choices(member)
