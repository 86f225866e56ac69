"""What `gpu.py` prints."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from benchmarks.common import loss_gap
from shardwise.run.state import installed_versions

LEAST_SPEED, LEAST_RATIO, MEMORY_ERROR = 12_500, 1.2, 0.1
LOSS_SHARE = 0.05  # of how far the loss moves in the run; rounding grows with that, and so does a wrong update

_LAYOUT = ("strategy", "offload", "compute.precision", "compute.micro_tokens", "compute.gradient_checkpointing")


def versions():
    found = installed_versions()
    for name in ("trl", "liger-kernel", "triton", "bitsandbytes", "flash-attn", "flash-attn-3"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return ", ".join(f"{name} {number}" for name, number in found.items())


def describe_shardwise(ours, untimed):
    launch = ours["launch"]
    plan, layout = launch["predicted"], " ".join(f"{key}={launch['layout'][key]}" for key in _LAYOUT)
    planned_mfu = f"MFU {plan['mfu']:.0%}, " if plan["mfu"] else ""
    return [
        f"Shardwise  {ours['speed']:,.0f} tokens/s, MFU {ours['mfu']:.0%}, {ours['peak']:.1f} GiB",
        f"  planned  {plan['tokens_per_s_per_device']:,.0f} tokens/s, {planned_mfu}{_planned_gib(ours):.1f} GiB",
        f"  layout   {layout}",
        f"  fast     {', '.join(launch['fast_paths']) or 'none'}",
        _times(ours, untimed),
        *(f"  {warning}" for warning in ours["warnings"]),
    ]


def describe_trl(trl, untimed):
    return [
        f"TRL        {trl['speed']:,.0f} tokens/s, {trl['peak']:.1f} GiB",
        "  used     " + " ".join(f"{key}={value}" for key, value in trl["used"].items()),
        _times(trl, untimed),
    ]


def losses_agree(ours, trl):
    return loss_gap(ours, trl) <= LOSS_SHARE * (max(trl["losses"]) - min(trl["losses"]))


def describe_both(ours, trl):
    verdict = "agree" if losses_agree(ours, trl) else "DIFFER"
    curves = "; ".join(" ".join(f"{loss:.3f}" for loss in side["losses"]) for side in (ours, trl))
    return [
        f"Ratio      {ours['speed'] / trl['speed']:.2f}",
        f"Losses     {verdict}, by at most {loss_gap(ours, trl):.1e} ({curves})",
    ]


def describe_targets(ours, trl, they_apply):
    """Of the `lora` row. Either side is None if it gave no figures."""

    def line(target, figure=None, is_met=False):
        verdict = "not judged" if not they_apply else "met" if is_met else "MISSED"
        return f"{target}: {verdict} ({figure})" if figure else f"{target}: not measured"

    speed, ratio = f"At least {LEAST_SPEED:,} tokens/s", f"At least {LEAST_RATIO} times TRL with Liger"
    memory = f"Memory within {MEMORY_ERROR:.0%} of the plan"
    if not ours:
        return [line(speed), line(ratio), line(memory)]
    error = ours["peak"] / _planned_gib(ours) - 1
    times = trl and trl["used"]["liger"] and losses_agree(ours, trl) and ours["speed"] / trl["speed"]
    return [
        line(speed, f"{ours['speed']:,.0f}", ours["speed"] >= LEAST_SPEED),
        line(ratio, f"{times:.2f}", times >= LEAST_RATIO) if times else line(ratio),
        line(memory, f"{error:+.1%}", abs(error) <= MEMORY_ERROR),
    ]


def _planned_gib(ours):
    return ours["launch"]["predicted"]["memory_gib"]["peak_allocated"]


def _times(side, untimed):
    seconds = side["seconds"]
    return (
        f"  time     {side['wall'] - sum(seconds):.0f} s to start, {sum(seconds[:untimed]):.1f} s of warm-up with any "
        f"compiling, then steps of {min(seconds[untimed:]):.2f} to {max(seconds[untimed:]):.2f} s"
    )
