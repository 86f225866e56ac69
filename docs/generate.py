"""Writes what follows from the code: `python -m docs.generate`. A test holds that it is current.

That is two whole pages, and the blocks that other pages ask for, as docs/blocks.py describes.
"""

import os
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic_core import PydanticUndefined

from docs import blocks
from docs.blocks import row
from shardwise.config import compose
from shardwise.config.groups import GROUPS
from shardwise.config.rules import conflict
from shardwise.config.schema import LEARNED_SECTIONS, schema_fields
from shardwise.config.schema.options import values_of
from shardwise.planner.limits import COMPILE_OBSTACLES
from shardwise.spec.options import AIO, FSDP, OFFLOADS, OPTIONS, ZERO
from shardwise.spec.tables import STRATEGIES

CONFIG_INTRODUCTION = """\
# Config reference

Every key, for a [recipe](recipes.md) or the command line. `sweep.*` is in [Sweeps](sweeps.md).

The sections marked *learned* are the hyperparameters, which define the run. Changing one under an existing `run.dir` is
refused, except to train longer. Everything else may change when you resume a run.

Past these limits, a setting is refused at once:

| What | At most |
|---|---|
| a YAML file | 1 MiB, and 2,000 keys |
| `defaults` lists | 200 files in all |
| what a `${...}` gives | 100,000 characters |
| YAML, in a file or a value | 20 levels deep, and 100,000 characters repeated by aliases |
| YAML's tags | those of JSON's types, such as `!!str` and `!!float` |
| a path | 3,800 bytes, and 255 for each name in it. Like all text, it must be UTF-8 with no NUL |
| devices | 16,384 in a node, and 1,048,576 in all |
| counts of steps, examples and tokens | 10¹⁵ |
| `train.epochs`, `method.rank` | 10⁹, and 1,048,576 |
| a hardware sheet's figures | from 10⁻⁹ to 10¹² |

| Environment variable | Meaning |
|---|---|
| `SHARDWISE_CACHE` | Where tokenised data and references go. Default `~/.cache/shardwise`. Every node must see it. |
| `SHARDWISE_ONEDNN=0` | On an AMD CPU, multiply with torch's default library instead of oneDNN. |

Exit status: 0 when a run finishes or stops on request, 1 when it fails, 2 for a mistake in the input, and 128 + the
signal's number after Ctrl-C or SIGTERM.
"""

SUPPORT_INTRODUCTION = """\
# What works with what

These tables are generated from the rules that check a config. A pair marked "no" is refused before anything starts,
with the nearest pair that works. Every strategy takes full fine-tuning and LoRA, `fp32`, `bf16` and `pure_bf16`, each
checkpointing mode, and every model. Tensor, context and pipeline parallelism [depend on the model](model-types.md).
"""

FEATURES = {
    "offload=cpu_optimizer": {"offload.name": "cpu_optimizer"},
    "offload=cpu": {"offload.name": "cpu"},
    "offload=nvme": {"offload.name": "nvme", "offload.path": "/scratch"},
    "method=lora": {"method.name": "lora"},
    "method=qlora": {"method.name": "qlora"},
    "objective=dpo": {"objective.name": "dpo"},
    "parallel.tensor": {"parallel.tensor": 2},
    "parallel.context": {"parallel.context": 2},
    "parallel.pipeline": {"parallel.pipeline": 2},
    "compute.precision=pure_bf16": {"compute.precision": "pure_bf16"},
    "model.balancing_loss": {"model.balancing_loss": 0.02},
}


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in choices(member)]


def shown(value):
    if value is None or value in ([], {}):
        return ""
    if isinstance(value, list):
        return f"`{','.join(map(str, value))}`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def config_page():
    lines = [CONFIG_INTRODUCTION]
    for section, fields in groupby(schema_fields(), lambda field: field[0].split(".")[0]):
        lines += [
            f"## {section}{' (learned)' * (section in LEARNED_SECTIONS)}\n",
            "| Key | Default | Meaning |\n|---|---|---|",
        ]
        for key, field in fields:
            default = compose().settings()[key] if field.default is PydanticUndefined else field.default
            options = choices(field.annotation)
            listed = f" One of {', '.join(f'`{option}`' for option in options)}." if len(options) > 1 else ""
            name = section if section in GROUPS and key == f"{section}.name" else key
            lines.append(row(f"`{name}`", shown(default), f"{field.description or ''}{listed}".replace("|", "\\|")))
        lines.append("")
    return "\n".join([*lines, *option_tables()])


def option_tables():
    yield "## The engines' options\n"
    yield "[Choosing a strategy](strategies.md#the-engines-own-options) has their defaults, and what is refused.\n"
    for prefix in (ZERO, FSDP, AIO):
        yield row(f"`{prefix}.`", "Values", "Under", "Meaning") + "\n|---|---|---|---|"
        for key, option in OPTIONS.items():
            if key.startswith(prefix):
                under = ", ".join(f"`{name}`" for name in option.strategies)
                under += "" if option.offloads == OFFLOADS else f" with `offload={'` or `'.join(option.offloads)}`"
                yield row(f"`{key.removeprefix(f'{prefix}.')}`", values_of(key), under, option.meaning)
        yield ""


def support_page():
    base, strategies = compose(), list(STRATEGIES)

    def able(*features):
        changes = {key: value for feature in features for key, value in FEATURES[feature].items()}
        return [name for name in strategies if not conflict(base.replace(changes | {"strategy.name": name}))]

    lines = [SUPPORT_INTRODUCTION, row("", *(f"`{name}`" for name in strategies)), "|---" * (len(strategies) + 1) + "|"]
    for feature in FEATURES:
        lines.append(row(f"`{feature}`", *("yes" if name in able(feature) else "no" for name in strategies)))
    lines += [
        "\nTwo of these combine under every strategy that has both, except:\n",
        "| | With | Works only under |",
        "|---|---|---|",
    ]
    for index, first in enumerate(FEATURES):
        for second in list(FEATURES)[index + 1 :]:
            expected = [name for name in able(first) if name in able(second)]
            if not FEATURES[first].keys() & FEATURES[second].keys() and able(first, second) != expected:
                under = ", ".join(f"`{name}`" for name in able(first, second)) or "none"
                lines.append(row(f"`{first}`", f"`{second}`", under))
    lines += ["\n[Compiling](fast-paths.md#compiling) goes with all the rest, but is left off with:\n"]
    lines += [f"- {obstacle}: {reason}." for obstacle, (_, reason) in COMPILE_OBSTACLES.items()]
    return "\n".join(lines) + "\n"


FOLDER = Path(__file__).parent
WRITTEN = {os.path.relpath(path, FOLDER): path for path in [FOLDER.parent / "README.md", *FOLDER.rglob("*.md")]}
# Each page's text as it should be, by its path from this folder.
PAGES = {"config.md": config_page, "support.md": support_page}
PAGES |= {name: partial(blocks.filled, path) for name, path in sorted(WRITTEN.items()) if blocks.asked_in(path)}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (FOLDER / name).write_text(page())
