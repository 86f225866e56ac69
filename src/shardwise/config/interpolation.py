"""`${...}` in values, resolved by OmegaConf."""

import re
from collections.abc import Iterable, Mapping
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from operator import getitem
from typing import Any

from shardwise.config.documents import MISSING, Setting
from shardwise.config.schema.arguments import as_spelled
from shardwise.config.text import MOST_REPEATED, as_text, is_text, nest, shortened
from shardwise.config.validate import is_section
from shardwise.errors import UserError, first_line

# Free text and shell, in which `${` is the user's own.
_VERBATIM = re.compile(r"(sweep\.)?(data\.system|eval\.prompts|cluster\.(setup|env|sbatch|container))(\..*)?", re.S)
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+):[\s'\"]*)?(\w[\w.-]*)(?![\w.-]*\s*:)")
_AS_TEXT = "To keep it as text, write \\${."


def is_interpolated(key: str, setting: Setting) -> bool:
    return not (setting.document.is_resolved or _VERBATIM.fullmatch(key)) and "${" in str(setting.value)


def is_missing(key: str, setting: Setting) -> bool:
    return setting.value == MISSING and not (setting.document.is_resolved or _VERBATIM.fullmatch(key))


def references(settings: Iterable[tuple[str, Setting]]) -> set[str]:
    """The keys that their `${...}` name."""
    texts = (str(setting.value) for key, setting in settings if is_interpolated(key, setting))
    return {name.rstrip(".") for text in texts for name in _REFERENCE.findall(text)}


def escaped(key: str, value: Any) -> Any:
    """As a recipe writes this value, for it to be read as it is."""
    return value if _VERBATIM.fullmatch(key) else _escaped(value)


def interpolate(
    keys: Iterable[str], settings: Mapping[str, Setting], defaults: Mapping[str, Any], times: dict | None = None
) -> dict[str, Any]:
    """The values of those keys, as text.

    `defaults` stand in for what is not among the settings. Calls that share `times` agree on `${now:...}`.
    """
    keys = list(keys)
    pending = {key: setting for key, setting in settings.items() if is_interpolated(key, setting)}
    order = _in_order([key for key in keys if key in pending], pending)
    values = {key: setting.value for key, setting in settings.items()}
    if order:
        known = {key: value for key, value in {**defaults, **values}.items() if key not in pending}
        missing = {key: MISSING for key, setting in settings.items() if is_missing(key, setting)}
        known = {key: _for_omegaconf(as_text(value)) for key, value in known.items()} | missing
        values |= _resolved(order, pending, known, {} if times is None else times)
    return {key: settings[key].document.locate(key, values[key]) for key in keys}


def _in_order(keys: list[str], pending: Mapping[str, Setting]) -> list[str]:
    """With those that they need, each after its own. So a mistake is named where it stands, and growth is cut off."""
    needs: dict[str, list[str]] = {}
    while keys:
        if (key := keys.pop()) not in needs:
            named = tuple(f"{name}." for name in references([(key, pending[key])]))
            needs[key] = [other for other in pending if f"{other}.".startswith(named)]
            keys += needs[key]
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        problem = f"{shortened(' -> '.join(cycle))} is a cycle of ${{...}}. Give one of them a value."
        raise pending[cycle[0]].document.error(problem) from None


def _resolved(
    order: list[str], pending: Mapping[str, Setting], known: Mapping[str, Any], times: dict
) -> dict[str, Any]:
    from hydra.core.utils import setup_globals
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    setup_globals()  # Hydra's own resolvers, such as `now`
    tree, values = OmegaConf.create(nest({**known, **dict.fromkeys(pending)})), {}
    OmegaConf.get_cache(tree)["now"] = times
    places = {key: (reduce(getitem, key.split(".")[:-1], tree), key.split(".")[-1]) for key in pending}
    try:
        for key, (section, name) in places.items():
            section[name] = pending[key].value
        for key in order:
            section, name = places[key]
            value = section[name]
            if isinstance(value, str) and (whole := sorted(filter(is_section, references([(key, pending[key])])))):
                raise ValueError(f"{whole[0]} is a section; name one of its keys, as in ${{strategy.name}}")
            is_nested = OmegaConf.is_config(value)
            values[key] = as_text(OmegaConf.to_container(value, resolve=True) if is_nested else value)
            if len(text := str(values[key])) > MOST_REPEATED or not is_text(text):
                raise ValueError(f"it gives more than {MOST_REPEATED:,} characters, or some that are not UTF-8")
            section[name] = _for_omegaconf(values[key])
    except (OmegaConfBaseException, ValueError, RecursionError) as error:
        raise unresolved(key, pending[key], error) from None
    return values


def unresolved(key: str, setting: Setting, error: Exception) -> UserError:
    cause = first_line(error)
    if found := re.search(r"Environment variable '(.*)' not found", cause):
        problem = f"the variable {found[1]} is not set. Export it, or give a default: ${{oc.env:{found[1]},VALUE}}."
    elif found := re.search(r"Interpolation key '(.*)' not found", cause):
        problem = f"there is no key {found[1]}. An environment variable is ${{oc.env:NAME}}. {_AS_TEXT}"
    elif "HydraConfig" in cause:
        problem = "${hydra:...} is set only in your own @hydra.main. Use ${oc.env:PWD}, or a key such as ${model.name}."
    else:
        problem = f"it cannot be resolved ({shortened(cause)}). {_AS_TEXT}"
    return setting.document.error(f"{key}={shortened(str(setting.value))}: {problem}")


def _for_omegaconf(value: Any) -> Any:
    """A program's own resolver may compute, so a number is one, unless it would print otherwise, as 0123 would."""
    spelled = as_spelled(value) if isinstance(value, str) and not value.lstrip().startswith(("[", "{")) else None
    return spelled if isinstance(spelled, int | float) and as_text(spelled) == value else _escaped(value)


def _escaped(value: Any) -> Any:
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
