"""Outcomes become findings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardwise.config import Config
from shardwise.doctor.finding import CaseFinding, Finding
from shardwise.doctor.training.cases import Case
from shardwise.doctor.training.outcomes import Machine, Outcome

# How far a case may be from the reference. docs/doctor.md says what is measured.
FP32_LIMITS = {"loss": 2e-5, "norm": 1e-4, "weights": 1e-2, "moments": 5e-3}
BF16_LIMITS = {"loss": 5e-3, "norm": 2e-2, "weights": 0.25, "moments": 0.25}  # fp16's too
_STANDS_IN_FOR = {"flash_attention_3": "flash_attention", "efficient_attention": "flash_attention"}


def of_machines(ranks: Sequence[Machine], is_cpu: bool) -> Iterator[Finding]:
    hosts = list(dict.fromkeys(rank.host for rank in ranks))
    kinds = ", ".join(f"{count} x {kind}" for kind, count in Counter(rank.device for rank in ranks).items())
    yield Finding("ok", "devices", f"{kinds} on {', '.join(hosts)}, over {'gloo' if is_cpu else 'NCCL'}")
    sets = dict.fromkeys(rank.software for rank in ranks)
    for software in sets:
        if len(sets) == 1:
            yield Finding("ok", "versions", software)
        else:
            where = ", ".join(dict.fromkeys(rank.host for rank in ranks if rank.software == software))
            yield Finding("warning", "versions", f"{where}: {software}", "Give all nodes the same environment.")


def of_case(case: Case, outcome: Outcome, logs: Path) -> CaseFinding:
    see = f"The logs are in {logs}"
    if outcome.not_run:
        return CaseFinding("absent", case.name, f"not run: {outcome.not_run}")
    if outcome.broke:
        return CaseFinding("failed", case.name, outcome.broke, see)
    limits = FP32_LIMITS if case.config.compute.precision == "fp32" else BF16_LIMITS
    detail = "  ".join(f"{name} {outcome.differences[name]:.1e}" for name in limits) + f"  {outcome.seconds:4.1f} s"
    if beyond := [name for name, limit in limits.items() if not outcome.differences[name] <= limit]:
        allowed = ", ".join(f"{name} {limits[name]:g}" for name in beyond)
        worst = f" The worst moment is {outcome.worst_tensor}." if "moments" in beyond else ""
        return CaseFinding("failed", case.name, detail, f"Wrong numbers: the limits are {allowed}.{worst} {see}")
    warnings = outcome.warnings
    if case.config.compute.compile is True and "compile" not in outcome.fast_paths:
        warnings = warnings or ["It ran, but not compiled."]
    if warnings:
        return CaseFinding("warning", case.name, detail, " ".join([*warnings, see]))
    return CaseFinding("ok", case.name, detail)


def of_fast_paths(trained: Sequence[tuple[Case, Outcome]], on_gpu: bool, compiles: bool = False) -> Finding:
    used = Counter(path for _, outcome in trained for path in outcome.fast_paths)
    counts = ", ".join(f"{path} in {count}" for path, count in sorted(used.items()))
    detail = f"of {len(trained)} cases, {counts or 'none used any'}"
    expected = {path for case, _ in trained for path in _expected_paths(case.config)} if on_gpu else set()
    expected |= {"compile"} if on_gpu and compiles else set()  # also if none of its cases could run
    if unused := sorted(expected - {_STANDS_IN_FOR.get(name, name) for name in used}):
        fix = "Training is right without them, but slower. A case's warning, or its log, says why each was left out."
        return Finding("warning", "fast paths", f"never used: {', '.join(unused)}; {detail}", fix)
    return Finding("ok", "fast paths", detail)


def summary(rows: Sequence[Finding], seconds: float, folder: Path) -> Finding:
    counts = Counter(row.status for row in rows)
    held = counts["ok"] + counts["warning"]
    detail = f"{held} cases hold, {counts['failed']} failed and {counts['absent']} were not run, in {seconds:.0f} s"
    if counts["failed"]:
        return Finding("failed", "training", detail, f"For a bug report, paste this table and attach {folder}")
    return Finding("ok" if held else "warning", "training", detail)


def _expected_paths(config: Config) -> list[str]:
    wanted = {
        "flash_attention": config.compute.precision != "fp32",
        "fused_adapter": config.method.adapters,
        "fused_dequantise": config.method.spec.quantised,
        "fused_head_gradient": not config.method.adapters,
    }
    return ["fused_norm", "fused_loss", "fused_optimizer", *(path for path, is_wanted in wanted.items() if is_wanted)]
