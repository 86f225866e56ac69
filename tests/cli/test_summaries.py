from pathlib import Path

import pytest

from shardwise.cli.summaries import print_runs, print_status, shown
from shardwise.commands.status import RunStatus
from shardwise.evaluation.scores import Comparison, Estimate, Score


@pytest.mark.parametrize(("name", "is_short"), [("runs/a", True), ("-a", False), ("~/a", False), ("", False)])
def test_a_path_is_short_only_where_a_command_would_read_it_alike(tmp_path, monkeypatch, name, is_short):
    monkeypatch.chdir(tmp_path)
    assert shown(tmp_path / name) == (name if is_short else str(tmp_path / name))
    assert shown(Path("/elsewhere")) == "/elsewhere"


def test_status_shows_a_finished_runs_scores(tmp_path, capsys):
    score = Score(name="loss", set=None, count=2, base=Estimate(3.0), tuned=Estimate(1.25), change=Estimate(-1.75))
    scored = Comparison(step=8, sets=["test.jsonl"], scores=[score])
    print_status(RunStatus(dir=tmp_path, state="finished", comparisons=[scored, scored]))
    printed = capsys.readouterr().out.partition("Scores on test.jsonl:")[2]
    assert (printed.count("1.2500"), printed.count("95% intervals")) == (2, 1)


def test_list_tells_a_cut_trial_from_a_stopped_run(tmp_path, capsys):
    print_runs([RunStatus(dir=tmp_path / "a", state="stopped", cut_at=step) for step in (2, None)], tmp_path)
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["state", "cut", "stopped"]
