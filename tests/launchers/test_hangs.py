"""What the supervisor makes of stalled ranks' reports. tests/worker/test_launches.py has real hangs."""

import pytest

from shardwise.launchers.hangs import LONG_SECONDS, HangDetector, describe_hang
from shardwise.run.launch_notes import Stall

LIMIT, PERIOD = 80, 10


def first_verdict(ranks, looks=400, saved_bytes=lambda look: 0):
    """Each of `ranks` gives, for a look, the fields that it reports then, or None. Returns the time and the message."""
    detector, reports = HangDetector(len(ranks), PERIOD), {}
    for look in range(1, looks):
        for rank, says in enumerate(ranks):
            if (fields := says(look)) is not None:
                usual = {"seconds": look * PERIOD, "marks": 5, "collectives": 2, "activity": "step 3", "is_long": False}
                reports[rank] = Stall(rank=rank, beat=look, limit=LIMIT, stack="", **usual | fields)
        if found := detector.look(reports.values(), saved_bytes(look)):
            return look * PERIOD, describe_hang(found, ["a", "b"])
    return None


def always(**fields):
    return lambda look: fields


@pytest.mark.parametrize(
    ("ranks", "seconds", "blame"),
    [
        ([always(), lambda look: None], LIMIT, "Rank 1 on b is behind: no answer"),
        ([always(is_long=True), lambda look: {"marks": 6} if look < 20 else None], 240, "Rank 1 on b is behind: no"),
        ([always(collectives=1), always()], LIMIT, "Rank 0 on a is behind: alive"),
        ([always(is_long=True), always(marks=4)], LIMIT, "Rank 1 on b is behind: alive"),
        ([always(), always()], LIMIT, "All ranks are at the same point"),
        ([always(is_long=True), always(marks=6)], LONG_SECONDS + PERIOD, "Rank 0 on a is behind: alive"),
    ],
)
def test_a_hang_is_found_in_time_and_the_right_rank_is_blamed(ranks, seconds, blame):
    when, message = first_verdict(ranks)
    assert when == seconds
    assert blame in message


def test_a_save_whose_files_grow_is_no_hang():
    assert first_verdict([always(is_long=True)] * 2, saved_bytes=lambda look: look // 100) is None


def test_a_rank_that_has_gone_on_is_not_missed_by_one_that_soon_follows():
    def busy_until(last):
        return lambda look: {"is_long": True} if look < last else {"seconds": 0, "marks": 6} if look == last else None

    assert first_verdict([busy_until(20), busy_until(23)]) is None
