"""Which arguments a chat template takes, and how `data.template_args` is written into it."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jinja2 import Environment, TemplateError, meta, nodes

from shardwise.config.schema.arguments import is_reserved
from shardwise.errors import UserError, suggest

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' own, which Jinja lacks


def with_defaults(source: str, arguments: Mapping[str, Any]) -> str:
    """As defaults, so that a row's own arguments win, and later those of whoever serves the model."""
    known = argument_names(source) if arguments else ()
    for name in arguments:
        if known is not None and name not in known:
            takes = f"It takes {', '.join(known)}." if known else "It takes none."
            raise UserError(
                f"data.template_args.{name}: the chat template has no such argument.{suggest(name, known)} {takes}"
            )
    # Jinja reads Python's literals, and takes away the one newline after a tag.
    lines = (
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
        for name, value in arguments.items()
    )
    return "".join(lines) + source


@lru_cache(maxsize=8)
def argument_names(source: str) -> tuple[str, ...] | None:
    """None for a template that is not valid, which rendering then reports."""
    try:
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
        undeclared = meta.find_undeclared_variables(tree)
    except TemplateError:
        return None
    # Jinja also counts a variable that is set in a branch. That is an argument only if it is read first.
    first_use = {name.name: name.ctx for name in reversed(_in_order(tree))}
    undeclared -= {macro.name for macro in tree.find_all(nodes.Macro)}
    return tuple(sorted(name for name in undeclared if first_use.get(name) == "load" and not is_reserved(name)))


def _in_order(node: nodes.Node) -> list[nodes.Name]:
    """The variables as they are evaluated: a value before the name that it is given."""
    if isinstance(node, nodes.Name):
        return [node]
    children = [node.node, node.target] if isinstance(node, nodes.Assign) else list(node.iter_child_nodes())
    if isinstance(node, nodes.Template):  # a macro runs when it is called, and has variables of its own
        children.sort(key=lambda child: isinstance(child, nodes.Macro))
    return [name for child in children for name in _in_order(child)]
