"""`strategy.deepspeed`, `strategy.fsdp` and `offload.aio`: what each name in them means, and which values it takes."""

import re
from difflib import SequenceMatcher
from functools import cache, partial
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationError

from shardwise.config.brackets import parse_brackets
from shardwise.config.schema.arguments import as_spelled
from shardwise.config.schema.refused_options import REFUSED, Verdict
from shardwise.config.text import flatten, nest, shortened
from shardwise.spec.options import AIO, DEEPSPEED, FSDP, MOST_ELEMENTS, OPTIONS, SECTIONS

_VERDICTS = {key: Verdict("tunable", key) for key in OPTIONS} | REFUSED
# DeepSpeed takes a name with or without the first, Accelerate adds the second, and torch's methods have the third.
_OPTIONAL_PREFIX = re.compile(r"(?<![^.])(stage3|fsdp|set)_")
_NEAR = 0.6  # as in `suggest`
_RENAMED = {"thread_count": "intra_op_parallelism"}
_NO_GROUP_SIZE = ". A strategy's name goes in strategy, and for groups of devices there is strategy=fsdp_hybrid_shard"


def classify(section: str, name: str) -> Verdict:
    """What an option is here, by its dotted name in a DeepSpeed JSON (`strategy.deepspeed`) or FSDP config.

    The end of a path is enough, where only one option ends so.
    """
    if section == DEEPSPEED and name.startswith("aio."):
        return classify(AIO, name.removeprefix("aio."))
    wanted = _plain(name)
    names = {key: _plain(key.removeprefix(f"{section}.")) for key in _VERDICTS if key.startswith(f"{section}.")}
    found = [
        key for key, known in names.items() if wanted == known or (key in REFUSED and wanted.startswith(f"{known}."))
    ]
    found = found or [key for key, known in names.items() if known.endswith(f".{wanted}")]
    if len(verdicts := {_VERDICTS[key] for key in found}) == 1:
        return verdicts.pop()
    if found:
        return Verdict("unknown", None, f"several options have that name. Use {' or '.join(found)}")
    if inside := [key for key, known in names.items() if f".{wanted}." in f".{known}"]:
        example = next(key for key in inside if key in OPTIONS)
        return Verdict("unknown", None, f"that is a section, not an option. Name one in it, such as {example}")
    return Verdict("unknown", None, f"no such option is known.{_nearest(shortened(wanted), names)}")


@cache
def full_name(key: str) -> str:
    """An option has several spellings, and any of them overrides another. Other keys have one."""
    section = next((section for section in SECTIONS if key.startswith(f"{section}.")), None)
    verdict = section and classify(section, key.removeprefix(f"{section}."))
    return str(verdict.key) if verdict and verdict.kind == "tunable" else key


def option_value(key: str, given: Any) -> bool | int:
    """Raises ValueError, saying what the option takes."""
    value, numbers = as_spelled(given.replace("_", "") if isinstance(given, str) else given), OPTIONS[key].numbers
    if numbers is None:
        if isinstance(value, bool):
            return value
        raise ValueError("expected true or false" + (_NO_GROUP_SIZE if key.endswith("after_forward") else ""))
    if type(value) in (int, float) and value % 1 == 0 and int(value) in numbers:
        return int(value)
    raise ValueError(f"expected {values_of(key)}")


def values_of(key: str) -> str:
    if (numbers := OPTIONS[key].numbers) is None:
        return "true or false"
    kind = "a whole number" if numbers.step == 1 else f"a multiple of {numbers.step:,}"
    most = "2^63 - 1" if numbers[-1] == MOST_ELEMENTS else f"{numbers[-1]:,}"
    return f"{kind} from {numbers[0]:,} to {most}"


def _plain(name: str) -> str:
    return _OPTIONAL_PREFIX.sub("", _RENAMED.get(name, name))


def _nearest(wanted: str, names: dict[str, str]) -> str:
    """By the last part first, since long paths are all alike."""

    def likeness(key: str) -> tuple[float, float]:
        typed, known = (name.rpartition(".")[2] for name in (wanted, names[key]))
        return SequenceMatcher(None, typed, known).ratio(), SequenceMatcher(None, wanted, names[key]).ratio()

    key = max(names, key=likeness)
    return f" Did you mean {key}?" if likeness(key)[0] >= _NEAR else " docs/config.md lists them"


def _options(section: str, value: Any) -> dict[str, Any]:
    """Each under its one full name. `null` and `auto` leave an option to Shardwise."""
    given = {} if value is None else parse_brackets(value)
    if not isinstance(given, dict):
        example = next(key for key in OPTIONS if key.startswith(section))
        raise ValueError(f"name each option, as in {example}=VALUE. `shardwise import FILE` translates a whole file")
    found: dict[str, bool | int | None] = {}
    problems: list[Any] = []
    for name, text in flatten(given).items():
        try:
            if (key := _key(section, name, text)) is None:
                continue
            parsed = None if text in (None, "auto") else option_value(key, text)
            if found.setdefault(key, parsed) != parsed:
                raise ValueError(f"that option is also set under another name. Write it as {key}, once")
        except ValueError as error:
            problems.append({"type": "value_error", "loc": (name,), "input": text, "ctx": {"error": error}})
    if problems:
        raise ValidationError.from_exception_data(section, problems)
    return nest({key.removeprefix(f"{section}."): found[key] for key in sorted(found) if found[key] is not None})


def _key(section: str, name: str, text: Any) -> str | None:
    """None for a null that takes away a section, or an option that was refused."""
    verdict = classify(section, name)
    if verdict.kind == "tunable" and str(verdict.key).startswith(section):
        return verdict.key
    is_section = any(key.startswith(f"{section}.{name}.") for key in OPTIONS)
    if text is None and (is_section or verdict.kind != "unknown"):
        return None
    raise ValueError(verdict.reason or f"it is called {verdict.key} here")


DeepSpeedOptions = Annotated[dict[str, Any], BeforeValidator(partial(_options, DEEPSPEED))]
FsdpOptions = Annotated[dict[str, Any], BeforeValidator(partial(_options, FSDP))]
AioOptions = Annotated[dict[str, Any], BeforeValidator(partial(_options, AIO))]
