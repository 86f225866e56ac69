"""`shardwise data`"""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich.text import Text

from shardwise.cli.common import AsJson, Cfg, ConfigDirs, Settings, compose_or_print, out, print_json

if TYPE_CHECKING:
    from shardwise.commands.data import DataReport
    from shardwise.data.summary import Span

_SHOWN_EXAMPLES, _SHOWN_CHARACTERS, _BAR = 3, 600, 40
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def data(settings: Settings = None, as_json: AsJson = False, config_dirs: ConfigDirs = None, cfg: Cfg = False) -> None:
    """Show what the model will be trained on. It prints examples, their trained tokens, lengths and counts."""
    config = compose_or_print(settings, config_dirs, cfg)

    from shardwise.commands.data import inspect_data

    report = inspect_data(config)
    if as_json:
        print_json(_as_json(report))
        return
    _print_examples(report)
    _print_histogram(report)
    _print_counts(report)


def _as_json(report: "DataReport") -> dict[str, Any]:
    preview = [
        {
            "text": "\n".join("".join(span.text for span in sequence) for sequence in example),
            "trained": [span.text for sequence in example for span in sequence if span.trained],
            "sequences": len(example),
            "captions": captions,
        }
        for example, captions in zip(report.summary.preview, report.summary.captions, strict=True)
    ]
    return report.summary.model_dump(exclude={"preview", "captions", "special_tokens"}) | {
        "histogram": [asdict(length_bin) for length_bin in report.histogram],
        "sharing_saves": round(report.sharing_saves, 4),
        "folder": str(report.folder),
        "preview": preview,
    }


def _print_examples(report: "DataReport") -> None:
    out.print(Text.assemble("Trained tokens look like ", _highlighted("this"), "."))
    for number, example in enumerate(report.summary.preview[:_SHOWN_EXAMPLES], 1):
        captions = report.summary.captions[number - 1]
        for part, sequence in enumerate(example, 1):
            turn = [f"sequence {part} of {len(example)}"] if len(example) > max(1, len(captions)) else []
            out.print(", ".join([f"\nExample {number}", *turn, *captions[part - 1 : part]]), style="bold")
            out.print(Text.assemble(*map(_shown, sequence)))


def _shown(span: "Span") -> Text:
    text, half = span.text, _SHOWN_CHARACTERS // 2
    if len(text) > 2 * _SHOWN_CHARACTERS:
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)  # they would drive the terminal
    return _highlighted(text) if span.trained else Text(text)


def _highlighted(text: str) -> Text:
    return Text(text, "black on green") if out.color_system and not out.no_color else Text(f"⟦{text}⟧")


def _print_histogram(report: "DataReport") -> None:
    out.print("\nLength in tokens", style="bold")
    most = max(length_bin.sequences for length_bin in report.histogram)
    for length_bin in report.histogram:
        bar = "█" * -(-_BAR * length_bin.sequences // most)
        out.print(f"{length_bin.shortest:>7,} to {length_bin.longest:<7,} {bar} {length_bin.sequences:,}")


def _print_counts(report: "DataReport") -> None:
    summary = report.summary
    split = f", as {summary.sequences:,} sequences" if summary.sequences > summary.examples else ""
    split += " (split by turn)" if split and not any("pairs" in shape for shape in summary.shapes) else ""
    if summary.good_examples is not None:
        split = f": {summary.good_examples:,} good, {summary.examples - summary.good_examples:,} bad"
    lines = [("Shape", ", ".join(summary.shapes)), ("Examples", f"{summary.examples:,}{split}")]
    if len(summary.sources) > 1:
        lines += [("", f"{count:,} ({count / summary.examples:.0%}) from {path}") for path, count in summary.sources]
    lines += [
        ("Dropped", f"{summary.dropped:,}"),
        (
            "Too long",
            f"{summary.too_long:,} over data.max_length ({summary.truncated:,} truncated); "
            f"the longest has {summary.longest:,} tokens",
        ),
        ("Duplicates", f"{summary.duplicates:,}"),
        ("Tokens", f"{summary.tokens:,}"),
        ("Trained tokens", f"{summary.label_tokens:,} ({summary.label_tokens / summary.tokens:.0%})"),
        (
            "Prefix sharing",
            f"saves {report.sharing_saves:.0%} of the tokens, on one device with steps of {report.step_size}",
        ),
    ]
    if summary.eval_examples:
        lines.append(("Evaluation", f"{summary.eval_examples:,} examples, {summary.eval_overlap:,} also trained on"))
    out.print()
    for name, value in [*lines, ("Cached in", str(report.folder))]:
        out.print(f"{name:<16}{value}")
