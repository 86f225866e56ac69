import json
import math
import re
import shlex
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest

from shardwise.commands.status import report_run
from shardwise.config import compose
from shardwise.errors import UserError
from shardwise.evaluation.scores import Comparison, Estimate, Score
from shardwise.report import history, write_report
from shardwise.report.charts import Curve, thinned
from shardwise.report.evaluation import changed_answers, confusion, without_repeats
from shardwise.report.history import History
from shardwise.report.run_page import restarts, time_spent
from shardwise.sweep.index import SweepIndex, TrialEntry
from shardwise.sweep.results import report_sweep
from tests.chat_project import launch, step_line, written_run

MARKUP = '<script>alert("$x^{$ 你好")</script><img src=x> {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, text):
        self.texts.append(text)


def test_a_failed_run_is_self_contained_and_users_text_stays_text(tmp_path):
    lines = [step_line(1), step_line(2, grad_norm=math.inf), {"step": 2, "eval_loss": 1.25}, step_line(3)]
    launches = [launch(), launch(1), launch(2, MARKUP, 4)]
    folder = written_run(tmp_path / "it's <b>", lines, launches, state="failed", error=MARKUP)
    folder.samples_file.write_text(json.dumps([dict.fromkeys(("prompt", "before", "after"), MARKUP)]))
    with folder.metrics_file.open("a") as file:
        file.write('{"step": 4, "lo')

    page = Page(report_run(folder.path))
    assert page.tags.count("svg") == 7
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.texts.count(MARKUP) == 4
    assert {"1.2500", "plan", "restart", f"now {MARKUP} on 4 devices, fp32"} < set(page.texts)

    _, _, chat_recipe, *overrides = shlex.split(next(text for text in page.texts if text.startswith("shardwise train")))
    again = compose(chat_recipe, overrides)
    assert again.learned() == folder.config().learned() and again.run.dir != str(folder.path)


def test_a_long_run_gives_a_small_page(tmp_path):
    folder = written_run(tmp_path / "run", [step_line(step) for step in range(1, 100_001)])
    assert report_run(folder.path).stat().st_size < 400_000


def test_thinning_keeps_a_spike():
    values = np.ones(100_000)
    values[54_321] = 9
    steps, means, _, greatest = thinned(np.arange(100_000.0), values)
    assert len(steps) == 400 and greatest.max() == 9
    assert means.mean() == pytest.approx(values.mean())


def test_a_history_is_bounded_and_keeps_spikes_and_sums(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_LINES_AT_ONCE", 100)
    monkeypatch.setattr(history, "_MOST_BUCKETS", 1000)
    losses = {4321: 9.0, 7: 0.25, 50: None}
    lines = [step_line(step, loss=losses.get(step, 1.0), slowest_rank=step % 2) for step in range(1, 5001)]
    path = written_run(tmp_path / "run", lines).metrics_file
    tracemalloc.start()
    read = History(path, ["loss", "seconds"], shared=range(1, 12))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size
    curve = Curve.of(read.series["loss"])
    least, greatest = curve.spread
    assert (len(curve.steps), least.min(), greatest.max()) == (400, 0.25, 9)
    assert curve.steps[greatest.argmax()] == pytest.approx(4321, abs=16)
    assert read.series["seconds"].total == 5000
    assert read.times_slowest == {1: 6, 0: 5} and read.waited_for == pytest.approx({1: 1.2, 0: 1})


def test_numbers_that_are_not_finite_and_skipped_steps_are_reported(tmp_path):
    lines = [step_line(1, loss=math.nan, grad_norm=None), {"step": 2, "skipped": True}, {"step": 2, "eval_loss": None}]
    page = Page(report_run(written_run(tmp_path / "run", lines, total_steps=5).path))
    assert page.texts.count("not finite") == 2 and "2 of 5" in page.texts


def test_only_an_earlier_report_is_overwritten(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("shardwise.report.run_page.chart", lambda *_, **__: "")  # drawing takes most of the time
    folder = written_run(tmp_path / "run", [step_line(1)])
    own = [tmp_path / "data.jsonl", tmp_path / "report.html", folder.path / "report.html"]
    for path, output in zip(own, [own[0], tmp_path, None], strict=True):
        path.write_text("<!doctype html><title>My notes · Shardwise</title>")
        with pytest.raises(UserError, match="is not a Shardwise report"):
            report_run(folder.path, output)
    write_report(folder)
    assert "is not a Shardwise report" in caplog.text
    assert {path.read_text() for path in own} == {"<!doctype html><title>My notes · Shardwise</title>"}

    (tmp_path / "link").symlink_to(report_run(folder.path, tmp_path / "page"))
    folder.metrics_file.write_text(json.dumps(step_line(1, loss=0.125)))
    report_run(folder.path, tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and "0.1250" in (tmp_path / "page").read_text()


def test_time_is_split_and_the_last_save_counts():
    ended = launch().model_copy(update={"measured": {"save_seconds": 3}})
    spent = time_spent([step_line(step) for step in range(1, 11)], [ended])
    assert spent == pytest.approx({"data": 1, "compute": 7, "waiting": 2, "saving": 5.5})


def test_a_new_layout_is_marked_even_if_its_first_launch_made_no_step():
    launches = [launch(), launch(5, "zero3"), launch(5, "zero3"), launch(9, "zero3")]
    assert restarts(launches) == [(5, "now zero3 on 2 devices, fp32"), (9, "restart")]


def test_a_sweep_is_ranked_and_overlaid(tmp_path):
    trials = {"skipped": TrialEntry(overrides={"data.system": MARKUP}, skipped="does not fit")}
    for name, loss in (("worse", 2.0), ("better", 1.0)):
        written_run(tmp_path / name, [step_line(1), step_line(2, loss=loss)], state="finished")
        trials[name] = TrialEntry(overrides={"data.system": "plain"})
    SweepIndex(trials=trials).write(tmp_path)
    path = report_sweep(tmp_path)
    page = Page(path)
    assert page.texts.index("better") < page.texts.index("worse") < page.texts.index(MARKUP)
    first_chart = re.search(r"<svg.*?</svg>", path.read_text(), re.DOTALL)[0]
    assert "#2563eb" in first_chart and "#ea580c" in first_chart


def test_nothing_to_report_is_one_line(tmp_path):
    with pytest.raises(UserError, match="is not a run folder"):
        report_run(tmp_path)
    with pytest.raises(UserError, match="has no steps yet"):
        report_run(written_run(tmp_path / "run", []).path)


def test_the_report_at_the_end_of_a_launch_never_raises(tmp_path, caplog):
    folder = written_run(tmp_path / "run", [step_line(1)])
    folder.config_file.unlink()
    write_report(folder)
    assert "report.html was not written" in caplog.text


def test_a_table_of_scores_that_another_holds_is_shown_once():
    def table(step, **means):
        scores = [Score(name=name, set=None, count=9, base=Estimate(mean)) for name, mean in means.items()]
        return Comparison(step=step, sets=["a"], scores=scores)

    kept = [table(8, loss=1, number=0.5), table(8, loss=2), table(4, loss=1)]
    assert without_repeats([table(8, loss=1), *kept]) == kept


def answered(*triples):
    rows = [dict(zip(("reference", "base_answer", "answer"), triple, strict=True)) for triple in triples]
    return [row | {f"{side}score": row[f"{side}answer"] == row["reference"] for side in ("", "base_")} for row in rows]


def test_answers_that_became_wrong_come_first_and_unchanged_ones_not_at_all():
    mended, _, still_wrong, _, spoilt = rows = answered("aba", "aaa", "abc", "abb", "aab")
    assert changed_answers(rows) == [spoilt, still_wrong, mended]


def test_a_confusion_table_is_for_few_references_that_come_again():
    assert confusion(answered("a-a", "a-b", "a-b", "b-b", "b-?")) == {
        "classes": ["a", "b"],
        "counts": [[1, 2, 0], [0, 1, 1]],
    }
    assert confusion(answered("a-a", "b-b")) is None
    assert confusion(answered(*[(str(number % 21), "", "") for number in range(99)])) is None
