"""Decides from the stalled ranks' reports whether a launch hangs, and which rank is to blame."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from shardwise.run.launch_notes import Stall

LONG_SECONDS = 50 * 60  # for the first step, an evaluation or a save; collectives time out after an hour
_MOST_NAMED = 8


class HangDetector:
    """Time is counted in looks, so that a job that was suspended as a whole does not wake to a hang."""

    def __init__(self, world_size: int, seconds_between_looks: float) -> None:
        self.world_size, self._period, self._clock = world_size, seconds_between_looks, 0.0
        self._heard: dict[int, tuple[int, float]] = {}  # each rank's latest beat, and when it came
        self._written, self._written_at = 0, 0.0

    def look(self, reports: Iterable[Stall], checkpoint_bytes: int) -> dict[int, Stall] | None:
        """If the launch hangs: the reports of the ranks that still give any."""
        self._clock += self._period
        if checkpoint_bytes != self._written:  # a save whose files still grow is not hanging
            self._written, self._written_at = checkpoint_bytes, self._clock
        fresh = {report.rank: report for report in reports if self._is_fresh(report)}
        if not (overdue := [report for report in fresh.values() if report.seconds >= report.limit]):
            return None
        idle = min(max(report.seconds for report in overdue), self._clock - self._written_at)
        if len(fresh) < self.world_size or idle > max(overdue[0].limit, LONG_SECONDS):
            return fresh
        return None if any(fresh[rank].is_long for rank in _furthest_behind(fresh)) else fresh

    def _is_fresh(self, report: Stall) -> bool:
        if report.rank not in self._heard or self._heard[report.rank][0] != report.beat:
            self._heard[report.rank] = report.beat, self._clock
        return self._clock - self._heard[report.rank][1] <= report.limit / 2


def describe_hang(reports: Mapping[int, Stall], hosts: Sequence[str]) -> str:
    longest = max(reports.values(), key=attrgetter("seconds"))
    return (
        f"The job hung in {longest.activity}, with no progress for {longest.seconds:.0f} s. {blame(reports, hosts)} "
        "The log has the stacks. The same command resumes from the last checkpoint."
    )


def _furthest_behind(reports: Mapping[int, Stall]) -> list[int]:
    least = min((report.marks, report.collectives) for report in reports.values())
    return [rank for rank, report in reports.items() if (report.marks, report.collectives) == least]


def blame(reports: Mapping[int, Stall], hosts: Sequence[str]) -> str:
    def named(ranks: list[int]) -> str:
        listed = ", ".join(f"{rank} on {hosts[rank]}" for rank in ranks[:_MOST_NAMED])
        more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
        return f"Ranks {listed}{more} are behind" if len(ranks) > 1 else f"Rank {listed} is behind"

    if silent := [rank for rank in range(len(hosts)) if rank not in reports]:
        return f"{named(silent)}: no answer, so suspended, frozen or cut off."
    if len(behind := _furthest_behind(reports)) < len(hosts):
        return f"{named(behind)}: alive, but not yet at the collective that the others wait in."
    if len(hosts) == 1:
        return f"{named(behind)}: it is the only one."
    return "All ranks are at the same point, so suspect the network, a device or the file system."


def stacks(reports: Mapping[int, Stall]) -> str:
    """Ranks with the same stack share it."""
    ranks: dict[str, list[str]] = {}
    for rank, report in sorted(reports.items()):
        ranks.setdefault(report.stack, []).append(str(rank))
    return "".join(f"Stack of rank {', '.join(alike)}:\n{stack}\n" for stack, alike in ranks.items())
