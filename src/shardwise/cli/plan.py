"""`shardwise plan`."""

from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from rich.text import Text

from shardwise.cli.common import (
    AsJson,
    Cfg,
    ConfigDirs,
    Settings,
    compose_or_print,
    out,
    print_json,
    print_table,
    read_settings,
)
from shardwise.units import format_bytes

if TYPE_CHECKING:
    from shardwise.commands.plan import Option, Plan

_BAR_WIDTH = 24
_COLOURS = {
    "weights": "blue",
    "gradients": "cyan",
    "optimizer": "magenta",
    "activations": "green",
    "logits": "yellow",
    "buffers": "white",
}
_KEYS = ("strategy", "compute.\nmicro_tokens", "compute.\ngradient_checkpointing")
_LEFT_ALIGNED = (*_KEYS, "memory at its peak", "with")


def plan(settings: Settings = None, as_json: AsJson = False, config_dirs: ConfigDirs = None, cfg: Cfg = False) -> None:
    """Predict what fits, and how fast, before you queue."""
    if cfg:
        compose_or_print(settings, config_dirs, cfg)

    from shardwise.commands.plan import plan as make_plan

    result = make_plan(*read_settings(settings, config_dirs, cfg))
    if as_json:
        print_json(result.as_json())
        return
    _print_heading(result)
    _print_candidates(result)
    legend = [Text.assemble((part[0].upper(), colour), f" {part}") for part, colour in _COLOURS.items()]
    out.print(
        Text.assemble("\n", Text(", ").join(legend), ". GiB adds what torch does not count. All are predictions.\n")
    )
    for warning in result.warnings:
        out.print(f"Warning: {warning}", style="yellow")
    if result.command:
        out.print(result.command, style="bold")
    elif result.remedies:
        out.print("Nothing fits. Each of these would:" + "".join(f"\n  {remedy}" for remedy in result.remedies))
    else:
        out.print("Nothing fits, and no single change is enough: choose a smaller model, or larger hardware.")
    out.print(result.limit)


def _compiles(result: "Plan") -> bool:
    return any(option.layout.compiled for option in result.candidates)


def _print_heading(result: "Plan") -> None:
    from shardwise.data.steps import step_size

    config = result.candidates[0].config
    trained = f", {result.trainable_parameters:,} trained" if config.method.adapters else ""
    steps = f"{result.steps:,} steps" if result.steps else "steps"
    out.print(f"{config.model.name}: {result.parameters:,} parameters{trained}", style="bold")
    how = f"{config.compute.precision}, compiled" if _compiles(result) else config.compute.precision
    out.print(
        f"{result.devices} with {format_bytes(result.device_bytes)} each; {how}; {steps} of "
        f"{step_size(config)}; a checkpoint takes {format_bytes(result.checkpoint_bytes)}."
    )
    disk = result.disk
    kept = filter(
        None, ["model/", "best/" if disk.has_best else "", f"{disk.exports:,} in exports/" if disk.exports else ""]
    )
    out.print(
        f"The run needs up to {format_bytes(disk.peak)} of disk: {disk.keep + 1} checkpoints, "
        f"and {format_bytes(disk.model)} for each model ({', '.join(kept)})."
    )
    out.print("".join(f"{assumption}\n" for assumption in result.assumptions))


def _print_candidates(result: "Plan") -> None:
    """A heading has two lines, since the keys' names are much wider than their values."""
    rows = [_row(option, result) for option in result.candidates]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    above, _, below = zip(*(heading.rpartition("\n") for heading in headings), strict=True)
    table: list[list[str | Text]] = [[Text(words, "bold") for words in line] for line in (above, below)]
    table += [[row[heading] for heading in headings] for row in rows]
    print_table(table, [index for index, heading in enumerate(headings) if heading not in _LEFT_ALIGNED])


def _row(option: "Option", result: "Plan") -> dict[str, str | Text]:
    """A column that is empty in every row is not printed."""
    layout, predicted = option.layout, option.predicted
    settings = layout.overrides() | ({"compute.compile": "false"} if _compiles(result) and not layout.compiled else {})
    chosen = {heading: str(settings.pop(heading.replace("\n", ""))) for heading in _KEYS}
    device_hours = "CPU-hours" if option.config.hardware.is_cpu else "GPU-hours"
    return {
        **chosen,
        "memory at its peak": _bar(option, result.device_bytes),
        "GiB": f"{predicted.memory_gib['total']:,.1f}",
        "fits": "yes" if predicted.fits else Text("no", "red"),
        "host\nGiB": f"{predicted.host_gib:,.1f}",
        "NVMe\nGiB": f"{predicted.nvme_gib:,.0f}" if predicted.nvme_gib else "",
        "tokens/s\na device": f"{predicted.tokens_per_s_per_device:,.0f}",
        "MFU": f"{predicted.mfu:.0%}" if predicted.mfu else "",
        "hours": _hours(predicted.hours, decimals=2),
        device_hours: _hours(predicted.gpu_hours, decimals=1),
        "with": " ".join(f"{key}={value}" for key, value in settings.items()),
    }


def _hours(hours: float | None, decimals: int) -> str:
    if not hours:
        return ""
    least = 10**-decimals
    return f"{hours:,.{decimals}f}" if hours >= least else f"<{least}"


def _bar(option: "Option", capacity: float) -> Text:
    """The brackets are the device. What is too large for it is drawn to its own scale, and ends in an arrow."""
    parts = option.at_peak
    cell = max(capacity, parts.total) / _BAR_WIDTH
    edges = [0, *(round(end / cell) for end in accumulate(getattr(parts, part) for part in _COLOURS))]
    spans = zip(_COLOURS.items(), pairwise(edges), strict=True)
    cells = [(part[0].upper() * (end - start), colour) for (part, colour), (start, end) in spans]
    return Text.assemble("[", *cells, "." * (_BAR_WIDTH - edges[-1]), ">" if parts.total > capacity else "]")
