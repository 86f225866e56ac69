import re
from decimal import Decimal

import pytest

from shardwise.errors import UserError
from shardwise.evaluation.metrics import Metric, MetricError, final_number


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("48/2 = <<48/2=24>>24 in May.\n#### 72", "72"),
        ("It costs $1,250.50.", "1250.5"),
        ("The answer is 18.", "18"),
        ("18.00 dollars", "18"),
        ("She has -$5 left", "-5"),
        ("It fell to \u22123", "-3"),
        ("10-4", "4"),
        ("COVID-19", "19"),
        ("1,2,3", "3"),
        ("12,3456", "3456"),
        ("about .5", "0.5"),
        ("and so...5", "5"),
        ("**42%**", "42"),
        ("9" * 30, "9" * 30),
    ],
)
def test_the_final_number(text, value):
    assert final_number(text) == Decimal(value)


@pytest.mark.parametrize(
    ("metric", "answer", "reference", "score"),
    [
        ("exact_match", " card_arrival\n", "card_arrival", 1),
        ("exact_match", "Card_arrival", "card_arrival", 0),
        ("exact_match", "card_arrival.", "card_arrival", 0),
        ("number", "So 1,000.0 it is", "#### 1000", 1),
        ("number", "1000, or else 7", "#### 1000", 0),
        ("number", "No idea", "#### 0", 0),
    ],
)
def test_built_in_metrics(metric, answer, reference, score):
    assert Metric(metric)(answer, reference, {}, "row 1") == score


def test_a_reference_without_a_number_is_not_scored_as_a_miss():
    with pytest.raises(MetricError, match=r"a\.csv, line 3: the reference .*Paris.* has no number"):
        Metric("number")("4", "Paris", {}, "a.csv, line 3")


def metric_of(folder, source):
    (folder / "mine.py").write_text(source)
    return Metric(f"{folder}/mine.py:score")


def test_a_users_metric_imports_its_neighbours_and_cannot_spoil_the_row_or_the_output(tmp_path, capsys):
    (tmp_path / "neighbour_of_mine.py").write_text("WEIGHT = 0.5")
    source = "from neighbour_of_mine import WEIGHT\ndef score(a, r, row):\n print(a)\n return WEIGHT * row.pop('n')"
    row = {"n": 3}
    assert metric_of(tmp_path, source)("a", "r", row, "row 1") == 1.5
    assert (row, capsys.readouterr().out) == ({"n": 3}, "")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(", "cannot be imported: SyntaxError"),
        ("\nimport not_installed", "No module named 'not_installed', in its line 2"),
        ("raise SystemExit(3)", "cannot be imported: SystemExit"),
        ("def scores(a, r, row): ...", "no function score. Did you mean"),
        ("score = 3", "def score(answer, reference, row)"),
    ],
)
def test_a_file_that_gives_no_metric(tmp_path, source, message):
    with pytest.raises(UserError, match=re.escape(message)):
        metric_of(tmp_path, source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(a, r, row):\n return row['level']", "KeyError: 'level', in its line 2"),
        ("def score(a, r): ...", "Write it as: def score(answer, reference, row)"),
        ("def score(a, r, row): ...", "it returns"),
        ("def score(a, r, row): return '1'", "not a finite number"),
        ("def score(a, r, row): return float('nan')", "not a finite number"),
    ],
)
def test_a_metric_that_fails_names_the_row(tmp_path, source, message):
    with pytest.raises(MetricError, match=rf"fails on a\.csv, line 7: .*{re.escape(message)}"):
        metric_of(tmp_path, source)("a", "r", {}, "a.csv, line 7")
