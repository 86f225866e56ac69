"""What the scripts in `scripts/` leave behind."""

import json
from pathlib import Path

WAITS, TRAINS = "code/waits.py", "code/trains.py"
ZERO3 = ("strategy=zero3", "strategy.deepspeed.stage3_param_persistence_threshold=0")  # or tiny weights stay whole


def starts(run, rank=0):
    path = Path(run, f"starts-{rank}.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def assert_engine(name, engine, **more):
    """Both ranks had it, and they shared the rows between them."""
    ranks = [json.loads(Path(f"{name}-{rank}.json").read_text()) for rank in range(2)]
    first, second = (set(found.pop("rows_seen")) for found in ranks)
    assert first and second and not first & second
    asked = {"engine": engine, "processes": 2, "world": 2} | more
    for found in ranks:
        assert {key: found.get(key) for key in asked} == asked, found
