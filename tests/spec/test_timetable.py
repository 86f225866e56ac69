"""The clock that the engine follows, and the planner's formulas for it."""

from itertools import accumulate, pairwise, product

import pytest

from shardwise.config import compose
from shardwise.spec.timetable import Action, Timetable, chunk_layers, layers_per_stage
from shardwise.stored.describe import model_architecture

SCHEDULES = [("layerwise", 1), ("gpipe", 1), ("1f1b", 1), ("interleaved", 1), ("interleaved", 3)]


def timetables(schedule, laps):
    return [Timetable(schedule, stages, stages * laps, batches) for stages in (2, 3, 5) for batches in range(1, 17)]


def actions_of(timetable, stage):
    chunks = range(stage, timetable.chunks, timetable.stages)
    actions = map(Action._make, product(("forward", "backward"), chunks, range(timetable.batches)))
    return sorted(actions, key=timetable.tick)


@pytest.mark.parametrize(("schedule", "laps"), SCHEDULES)
def test_a_stage_does_one_thing_at_a_time_and_each_after_what_it_needs(schedule, laps):
    for timetable in timetables(schedule, laps):
        for stage in range(timetable.stages):
            actions = actions_of(timetable, stage)
            assert len(set(map(timetable.tick, actions))) == len(actions)
        for batch in range(timetable.batches):
            there = [Action("forward", chunk, batch) for chunk in range(timetable.chunks)]
            back = [action._replace(direction="backward") for action in reversed(there)]
            assert all(early < late for early, late in pairwise(map(timetable.tick, there + back)))


@pytest.mark.parametrize(("schedule", "laps"), SCHEDULES)
def test_the_passes_in_flight_are_as_many_as_the_planner_says(schedule, laps):
    for timetable in timetables(schedule, laps):
        for stage in range(timetable.stages):
            most = max(accumulate(1 if a.direction == "forward" else -1 for a in actions_of(timetable, stage)))
            assert most <= timetable.in_flight(stage)
            assert most == timetable.in_flight(stage) or timetable.batches % timetable.stages


def test_interleaving_is_idle_as_long_as_the_planner_says_even_if_all_stages_keep_in_step():
    for timetable in timetables("interleaved", 3):
        actions = [action for stage in range(timetable.stages) for action in actions_of(timetable, stage)]
        ticks = {(timetable.tick(action), action.direction) for action in actions}
        assert len(dict(ticks)) == len(ticks), "a forward pass would wait for a longer backward one"
        assert 1 - len(actions) / timetable.stages / len(ticks) == pytest.approx(timetable.idle_share)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_chunks_hold_every_layer_once_and_in_order(schedule):
    shape = model_architecture(compose(None, ["model=llama3_405b"]).model)
    chunks = chunk_layers(shape, 16, schedule)
    assert sum(chunks, ()) == tuple(range(126))
    assert tuple(sum(map(len, chunks[stage::16])) for stage in range(16)) == layers_per_stage(shape, 16)
    assert len(chunks) == (128 if schedule == "interleaved" else 16)
