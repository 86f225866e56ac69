"""Says what became of a launch that ended in the middle of a case, from its exit records and Python's stack dumps."""

import re
import signal
from collections.abc import Sequence

from shardwise.run.lifecycle import Exit, first_killed

_FATAL = re.compile(r"^Fatal Python error: (?!Aborted)(.*)", re.MULTILINE)  # NCCL also aborts when a peer has died
_FRAME = re.compile(r'^  File "(?:.*/)?(.*?/.*?)", line (\d+) in (.*)', re.MULTILINE)
_MOST_NAMED_RANKS = 8


def hang(logs: Sequence[str]) -> str:
    """Where each rank was. Those that are fewest come first, since the others probably wait for them."""
    places: dict[str, list[int]] = {}
    for rank, log in enumerate(logs):
        places.setdefault(_place(log), []).append(rank)
    return "; ".join(f"{_ranks(ranks)} {place}" for place, ranks in sorted(places.items(), key=lambda p: len(p[1])))


def crash(logs: Sequence[str], exits: Sequence[Exit]) -> str | None:
    """A rank's death makes its peers raise errors of their own, so a death counts before any error."""
    for rank, log in enumerate(logs):
        if fatal := _FATAL.search(log):
            return f"rank {rank} died: {fatal[1]}"
    if (killed := first_killed(exits)) and killed[1] != signal.SIGTERM:
        hint = ", as when host memory runs out" if killed[1] == signal.SIGKILL else ""
        return f"rank {killed[0]} was killed by {killed[1].name}{hint}"
    return next((each.error.replace("Rank", "rank", 1) for each in exits if each.error), None)


def _place(log: str) -> str:
    """faulthandler prints the main thread last, and its innermost frame first."""
    _, timed_out, stacks = log.rpartition("Timeout (")
    frame = _FRAME.search(stacks.rpartition("most recent call first")[2]) if timed_out else None
    return "in {2} ({0}:{1})".format(*frame.groups()) if frame else "gave no stack, so suspended, frozen or cut off"


def _ranks(ranks: list[int]) -> str:
    if len(ranks) > _MOST_NAMED_RANKS:
        return f"{len(ranks)} ranks"
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks))}"
