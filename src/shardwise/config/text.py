"""YAML in which every value is text, so that the schema alone decides its type."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from shardwise.errors import UserError

MOST_BYTES = 2**20
MOST_DEPTH = 20
MOST_REPEATED = 100_000  # characters, by all aliases together

_STANDARD = "tag:yaml.org,2002:"
_IMPLIED_TAGS = {_STANDARD + name for name in ("null", "merge")}
_PLAIN_TAGS = _IMPLIED_TAGS | {_STANDARD + name for name in ("str", "int", "float", "bool", "seq", "map")}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Python reads bytes that are not UTF-8 as surrogates
_PASTED_TEXT = {
    b"\t": "Indent with spaces, not tabs.",
    "\N{NO-BREAK SPACE}".encode(): "Replace its non-breaking spaces with plain ones.",
    b"```": "Remove the ``` lines.",
}


class RefusedYamlError(yaml.MarkedYAMLError):
    """It is YAML, but not of a kind that holds settings."""

    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


class _TextLoader(yaml.SafeLoader):
    """Plain YAML would read `12:00:00` as 43200 and `0123` as 83, let a repeated key pass, and grow without limit."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _IMPLIED_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = self._repeated = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # size and depth, with its aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._check_depth(1, mark)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            _check_node(node)
            self._extents[node] = self._extent(node)
            return node
        if node not in self._extents:
            raise RefusedYamlError("an alias stands inside its own anchor; write the values out", mark)
        size, depth = self._extents[node]
        self._check_depth(depth, mark)
        self._repeated += size
        if self._repeated > MOST_REPEATED:
            raise RefusedYamlError(f"its aliases repeat more than {MOST_REPEATED:,} characters; use fewer", mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):  # as for `!!int many`
            raise _tag_refused(node) from None

    def _check_depth(self, more: int, mark: Any) -> None:
        if self._depth + more > MOST_DEPTH:
            raise RefusedYamlError(f"it is nested more than {MOST_DEPTH} levels deep; settings need only a few", mark)

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1, 1
        children = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
        inside = [self._extents[child] for child in children]
        return 1 + sum(size for size, _ in inside), 1 + max((depth for _, depth in inside), default=0)


def _check_node(node: yaml.Node) -> None:
    if node.tag not in _PLAIN_TAGS:
        raise _tag_refused(node)
    if isinstance(node, yaml.ScalarNode) and not is_text(node.value):
        raise RefusedYamlError(f"{shortened(repr(node.value))} holds a NUL or a surrogate; remove it", node.start_mark)
    seen = set()
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        name = key.value if isinstance(key, yaml.ScalarNode) else key
        if name in seen:
            raise RefusedYamlError(f"'{name}' is set twice; keep one", key.start_mark)
        seen.add(name)


def _tag_refused(node: yaml.Node) -> RefusedYamlError:
    tag = node.tag.replace(_STANDARD, "!!")
    return RefusedYamlError(f"the tag {tag} cannot stand here; remove it, or put the text in quotes", node.start_mark)


def is_text(text: str) -> bool:
    """Whether it can go into a UTF-8 file, a path and a shell script."""
    return not _NOT_TEXT.search(text)


def shortened(text: str) -> str:
    """For a message."""
    return text if len(text) <= 200 else f"{text[:100]}...{text[-50:]}"


def parse_yaml(text: str | bytes) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except (ValueError, OverflowError):  # PyYAML lets these through, as for "\UFFFFFFFF"
        raise RefusedYamlError("an escape or a number is out of range", None) from None


def dump_yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def read_settings(path: Path, limited: bool = True) -> dict[str, Any]:
    """A YAML file of settings, by dotted key. One that Shardwise wrote is not `limited` in size."""
    return set_once(_leaves(read_tree(path, limited)), path)


def read_tree(path: Path, limited: bool = True) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1 if limited else -1)
        if limited and len(text) > MOST_BYTES:
            raise UserError(
                f"{path} is larger than {MOST_BYTES // 2**20} MiB, the limit for settings. "
                "If it is data, name it as data.path=FILE."
            )
        settings = parse_yaml(text)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if isinstance(error, RefusedYamlError):
            raise UserError(f"{path}{line} cannot be used: {error.problem}.") from None
        hint = "".join(f" {advice}" for sign, advice in _PASTED_TEXT.items() if sign in text)
        if not hint and error.context == "while parsing a flow sequence":
            hint = " Put each item in quotes."
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if settings is None:
        return {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold settings as `key: value` lines, such as `strategy: zero3`.")
    return settings


def set_once(settings: Iterable[tuple[str, Any]], path: Path, section: str = "") -> dict[str, Any]:
    """A file has several ways to spell a key, and no order in which one would win."""
    found: dict[str, Any] = {}
    for key, value in settings:
        if found.setdefault(key, value) != value:
            first, second = (shortened("null" if each is None else str(each)) for each in (found[key], value))
            key = f"{section}.{key}" if section else key
            raise UserError(f"{path}: {key} is set twice, to {first} and to {second}. Keep one.")
    return found


def as_text(value: Any) -> Any:
    """A Python value as YAML would have given it here: text, in lists and mappings."""
    if isinstance(value, Mapping):
        return {str(key): as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_text(item) for item in value]
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_leaves(nested))


def _leaves(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, last = key.split(".")
        section = nested
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[last] = value
    return nested
