"""Generated blocks inside written pages. A page asks in a comment, and the answer follows it, up to `<!-- end -->`.

What `shardwise plan` prints:

    <!-- generated plan model=llama3_8b hardware=h100_80gb -->
    <!-- end -->

A table with the best layout of each row's settings, which are added to those of the first line. The headings end in
names from `COLUMNS`. A row has its own cells and then its settings, or only settings, which are then its first cell.

    <!-- generated predictions model=llama3_8b hardware=h100_80gb
    Settings | GiB | Tokens/s a device
    method=lora
    Two nodes | cluster.nodes=2
    -->
    <!-- end -->

`KINDS` has the others. None may import torch, or depend on the machine that it is generated on.
"""

import re
import shlex
import textwrap
from contextlib import contextmanager
from unittest.mock import patch

from benchmarks import planner_published
from shardwise.cli.common import out, read_settings
from shardwise.cli.plan import plan as print_plan
from shardwise.commands.plan import plan
from shardwise.config.groups import shipped_files
from shardwise.hardware.sheets import shipped_sheets
from shardwise.planner.advice import typed

_OPENING = "<!-- generated "
_BLOCK = re.compile(rf"^({_OPENING}(\S+)(.*?)-->\n)(?:(?!{_OPENING}).)*?^(<!-- end -->)", re.DOTALL | re.MULTILINE)


def asked_in(page):
    return len(re.findall(f"^{_OPENING}", page.read_text(), re.MULTILINE))


def filled(page):
    def block(match):
        request, kind, arguments, end = match.groups()
        return f"{request}\n{KINDS[kind](arguments)}\n\n{end}"

    text, count = _BLOCK.subn(block, page.read_text())
    assert count == asked_in(page), f"a generated block of {page} has no `<!-- end -->`"
    return text


def row(*cells):
    return "| " + " | ".join(cells) + " |"


def table(headings, rows):
    """Columns of figures are aligned to the right."""
    is_figure = re.compile(r"[-+]?[\d.,]+ ?(%|s|M)?|does not fit|").fullmatch
    rules = ["--:" if all(map(is_figure, column)) else "---" for column in zip(*rows, strict=True)]
    return "\n".join([row(*headings), f"|{'|'.join(rules)}|", *(row(*cells) for cells in rows)])


@contextmanager
def _on_a_login_node(words):
    """What is installed here, and which GPUs there are, must not show in the manual."""
    assert any(word.startswith("hardware=") and word not in ("hardware=auto", "hardware=cpu") for word in words), (
        f"a generated plan names its GPU: {words}"
    )
    with (
        patch("shardwise.hardware.machine.visible_gpus", return_value=()),
        patch("shardwise.hardware.installed.has_deepspeed", return_value=True),
        patch("shardwise.commands.plan.obstacle_for", return_value=None),
    ):
        yield


def _plan(words):
    with _on_a_login_node(words):
        return plan(*read_settings(words, None, cfg=False))


def printed_plan(arguments):
    words = shlex.split(arguments)
    with _on_a_login_node(words), out.capture() as printed:
        print_plan(words)
    plain = re.sub(r"\x1b\[[\d;]*m", "", printed.get())  # a terminal gets colours
    return f"```console\n$ shardwise plan {shlex.join(words)}\n{plain}```"


def _layout(result, best):
    chosen = best.layout.overrides()
    sizes = ("compute.micro_tokens", "compute.gradient_checkpointing")
    return " ".join(f"`{word}`" for word in typed({key: value for key, value in chosen.items() if key not in sizes}))


def _if_it_fits(figure):
    return lambda result, best: figure(result, best) if best.predicted.fits else "does not fit"


def _step_seconds(best):
    return best.predicted.step_seconds["total"]


def _step_tokens(best):
    return best.predicted.tokens_per_s_per_device * best.layout.world_size * _step_seconds(best)


# Each takes the plan and its first candidate.
COLUMNS = {
    "GPUs": lambda _, best: f"{best.layout.world_size:,}",
    "Tokens in a step": lambda _, best: f"{_step_tokens(best):,.0f}",
    "Layout": _layout,
    "`compute.micro_tokens`": lambda _, best: f"{best.layout.micro_tokens:,}",
    "`compute.gradient_checkpointing`": lambda _, best: f"`{best.layout.checkpointing}`",
    "GiB": lambda _, best: f"{best.predicted.memory_gib['total']:,.1f}",
    "Fits": lambda _, best: "yes" if best.predicted.fits else "no",
    "Host GiB": lambda _, best: f"{best.predicted.host_gib:,.0f}",
    "NVMe GiB": lambda _, best: f"{best.predicted.nvme_gib:,.0f}",
    "Tokens/s a device": _if_it_fits(lambda _, best: f"{best.predicted.tokens_per_s_per_device:,.0f}"),
    "TFLOP/s a device": _if_it_fits(lambda _, best: f"{best.predicted.mfu * best.config.hardware.peak_tflops:.0f}"),
    "MFU": _if_it_fits(lambda _, best: f"{best.predicted.mfu:.0%}"),
    "Seconds a step": _if_it_fits(lambda _, best: f"{_step_seconds(best):,.1f}"),
    "Hours": _if_it_fits(lambda _, best: f"{best.predicted.hours:,.1f}"),
    "GPU-hours": _if_it_fits(lambda _, best: f"{best.predicted.gpu_hours:,.0f}"),
    "Limited by": lambda result, _: result.limit.removeprefix("It is limited by ").partition(";")[0].rstrip("."),
}


def predictions(arguments):
    common, *lines = arguments.rstrip().splitlines()
    headings, *asked = ([cell.strip() for cell in line.split("|")] for line in lines)
    rows = []
    for *cells, settings in asked:
        result, cells = _plan(shlex.split(f"{common} {settings}")), cells or [f"`{settings}`"]
        rows.append(cells + [COLUMNS[name](result, result.candidates[0]) for name in headings[len(cells) :]])
    return table(headings, rows)


def published(arguments):
    return table(*planner_published.TABLES[arguments.strip()]())


def presets(_):
    named = {name: file["name"] for name, file in sorted(shipped_files("model").items())}
    return table(["`model=`", "On the Hub"], [[f"`{name}`", f"`{hub_id}`"] for name, hub_id in named.items()])


def sheets(_):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(shipped_sheets())) + ".", width=120)


KINDS = {"plan": printed_plan, "predictions": predictions, "published": published, "presets": presets, "sheets": sheets}
