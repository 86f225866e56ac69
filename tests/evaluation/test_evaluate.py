"""`shardwise evaluate`, and the scores that end a run, against plain transformers and the run's own losses."""

import csv
import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from shardwise.commands.evaluate import evaluate
from shardwise.config import compose
from shardwise.data.prepare import prepare_held_out
from shardwise.errors import UserError
from shardwise.evaluation.questions import make_questions
from shardwise.run.metrics import read_evaluations
from tests.evaluation.plain import ROWS, assert_plain_answers, read_lines, same
from tests.processes import WITH_FAULTS, command_line, shardwise, started, wait_until
from tests.release.surface import printed
from tests.report.test_report import Page
from tests.runs.project import assert_same_curve, status, steps_of
from tests.tiny import save_rows

MOST = "eval.max_new_tokens=12"


def scores(*arguments, **options):
    return json.loads(shardwise("evaluate", *arguments, "--json", stderr=subprocess.DEVNULL, **options))


def lines_of(run):
    return {line["step"]: line for line in read_evaluations(run / "metrics.jsonl")}


def test_a_run_ends_with_the_scores_of_its_base_its_best_and_its_last_model(scored):
    run, output = scored
    lines, best = lines_of(run), status(run)["best_step"]
    assert list(lines) == list(range(0, 41, 5))
    assert 0 < best == min(lines, key=lambda step: lines[step]["eval_loss"]) < 40
    assert [step for step in lines if "eval_exact_match" in lines[step]] == [0, best, 40]
    assert [lines[40][f"eval_exact_match{name}"] for name in ("", "/seen.jsonl", "/unseen.jsonl")] == [0.6, 1, 0]
    assert lines[40]["eval_loss/seen.jsonl"] < 0.2 < 2 < lines[40]["eval_loss/unseen.jsonl"]
    assert "60.0% (23.1% to 88.2%)" in output
    assert f"step {best}, with eval_loss {lines[best]['eval_loss']:.4f}" in shardwise("status", run)


def test_what_is_scored_already_needs_no_launch(scored, monkeypatch):
    run, lines = scored[0], lines_of(scored[0])
    monkeypatch.setattr("shardwise.commands.evaluate.Here", None)
    best = status(run)["best_step"]
    for step, target, options in [(40, run, {}), (best, run, {"best": True}), (best, run / "best", {})]:
        found = evaluate(str(target), **options).as_json()
        assert found["tuned"]["step"] == step
        for side, line in (("base", lines[0]), ("tuned", lines[step])):
            assert (found[side]["loss"], found[side]["exact_match"]) == (
                same(line["eval_loss"]),
                line["eval_exact_match"],
            )
            assert found[side]["sets"]["unseen.jsonl"]["loss"] == same(line["eval_loss/unseen.jsonl"])
            assert found[side]["counts"] == {"loss": 5, "exact_match": 5}


def test_the_prompts_are_the_templates_and_text_stays_text(scored):
    run = scored[0]
    predictions = evaluate(str(run)).predictions
    tokenizer, system = AutoTokenizer.from_pretrained(run / "model"), {"role": "system", "content": "Be brief."}
    assert [(row["prompt"], row["reference"]) for row in read_lines(predictions)] == [
        (tokenizer.apply_chat_template([system, *asked], add_generation_prompt=True, tokenize=False), reply["content"])
        for *asked, reply in ROWS
    ]
    with predictions.with_suffix(".csv").open(newline="", encoding="utf-8-sig") as file:
        assert [(row["reference"], row["answer"]) for row in csv.DictReader(file)][2] == ("'=1+1", "'=1+1")
    assert predictions.with_suffix(".csv").read_text().startswith("\ufeffset,")
    page = Page(run / "report.html")
    assert not {"script", "img"} & set(page.tags)
    assert page.texts.index("<script>3</script>") < page.texts.index("=1+1"), "the wrong ones come first"
    assert f"best: step {status(run)['best_step']}" in page.texts


def test_chat_takes_the_best_model(unscored, quiz):
    shutil.copy(quiz.with_name("model") / "model.safetensors", unscored / "best")
    best, base, last = (
        printed("chat", str(unscored), "--prompt=Hello", *more) for more in (["--best"], ["--base"], [])
    )
    assert best == base != last == "The answer is 4.\n"


def test_two_ranks_answer_as_plain_transformers_does_and_a_new_metric_reuses_the_answers(unscored, quiz, monkeypatch):
    found = scores(unscored, MOST, "cluster.devices=2")
    assert_plain_answers(found["predictions"], 12, answer=unscored / "model", base_answer=quiz.with_name("model"))
    assert found["tuned"]["loss"] == same(lines_of(unscored)[40]["eval_loss"])
    progress = Path(found["predictions"]).with_name("progress.jsonl").read_text()
    assert progress.count('"replies": {"') == 2, "one process would answer all five in one batch"

    monkeypatch.setattr("shardwise.commands.evaluate.Here", None)
    again = evaluate(str(unscored), [MOST, f"eval.metric={quiz.with_name('metrics.py')}:longer"]).as_json()
    lengths = [len(row["answer"]) for row in read_lines(found["predictions"])]
    assert again["tuned"]["longer"] == pytest.approx((2 * sum(lengths[:3]) + 0.5 * sum(lengths[3:])) / 5)


@pytest.mark.slow
def test_a_stopped_evaluation_of_a_model_too_large_for_its_devices_goes_on(unscored, quiz):
    settings = [MOST, "hardware.memory_gib=0.00005", "cluster.devices=2", WITH_FAULTS]
    with started(command_line("evaluate", unscored, *settings, "cluster.env.SLOW_MATMUL=0")) as command:
        progress = wait_until(lambda: next(unscored.glob("evaluations/*/base/progress.jsonl"), None))
        command.send_signal(signal.SIGINT)
        assert "The same command resumes" in command.communicate(timeout=60)[0]
    before = progress.read_text()
    output = shardwise("evaluate", unscored, *settings)
    assert "2 of the model's 2 layers have no room" in output
    assert progress.read_text().startswith(before)
    assert progress.read_text().count('"losses": {"') == before.count('"losses": {"') == 1
    (predictions,) = unscored.glob("evaluations/*/step-40/predictions.jsonl")
    assert_plain_answers(predictions, 12, answer=unscored / "model", base_answer=quiz.with_name("model"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_adapters_are_scored_without_a_merge(quiz, tmp_path, method):
    run = tmp_path / "run"
    shardwise("train", quiz, f"method={method}", "run.stop_after=10", "eval.every_steps=10", f"run.dir={run}")
    found, lines = scores(run, "eval.generate=4", MOST), lines_of(run)
    assert [found[side]["loss"] for side in ("base", "tuned")] == [same(lines[step]["eval_loss"]) for step in (0, 10)]
    assert [each["counts"]["exact_match"] for each in found["tuned"]["sets"].values()] == [2, 2]
    shardwise("export", run, "--merge", "--output", tmp_path / "merged")
    assert_plain_answers(found["predictions"], 12, answer=tmp_path / "merged")

    adapter = shutil.copytree(run / "best", tmp_path / "adapter")
    data = [f"data.eval_path={quiz.with_name('unseen.jsonl')}", "data.system=Be brief.", "hardware=cpu"]
    alone = scores(adapter, *data, f"method={method}", cwd=tmp_path)
    assert alone["tuned"]["loss"] == same(lines[status(run)["best_step"]]["eval_loss/unseen.jsonl"])


@pytest.mark.slow
def test_a_plain_model_and_a_run_on_other_data(scored, unscored, quiz, tmp_path):
    other = f"data.eval_path={shutil.copy(quiz.with_name('seen.jsonl'), tmp_path / 'other.jsonl')}"
    settings = other, "data.system=Be brief.", "eval.generate=all", "hardware=cpu"
    output = shardwise("evaluate", scored[0] / "model", *settings, cwd=tmp_path)
    assert "Scoring the model: " in output and "base model" not in output
    alone = scores(scored[0] / "model", *settings, cwd=tmp_path)
    assert (alone["tuned"], alone["base"]["exact_match"]) == (None, 1)
    assert Path(alone["predictions"]).is_relative_to(tmp_path)
    cut_short = shardwise("evaluate", scored[0] / "model", *settings, "eval.max_new_tokens=1", cwd=tmp_path)
    assert " of the model's " in cut_short and "base model" not in cut_short
    tuned = scores(unscored, other)["tuned"]
    assert (list(tuned["sets"]), tuned["exact_match"], tuned["loss"]) == (
        ["other.jsonl"],
        1,
        same(alone["base"]["loss"]),
    )


@pytest.mark.slow
def test_a_metric_chooses_the_best_and_one_that_raises_loses_no_training(scored, quiz, tmp_path):
    run, metrics = tmp_path / "run", tmp_path / "metrics.py"
    metrics.write_text(
        "def hits(answer, reference, row):\n"
        "    assert answer == reference or not answer.endswith(('capital.', '4.', '+1')), 'misplaced'\n"
        "    return answer == reference\n"
    )
    settings = [quiz, f"run.dir={run}", f"eval.metric={metrics}:hits", "eval.select=hits", "eval.every_steps=10"]
    settings += ["strategy=zero3", "cluster.devices=2"]
    output = shardwise("train", *settings, expect=1)
    assert "seen.jsonl" in output and "AssertionError: misplaced" in output
    assert status(run)["checkpoint_step"] == len(steps_of(run)) >= 10

    metrics.write_text("def hits(answer, reference, row):\n    return answer == reference\n")
    shardwise("train", *settings)
    lines, found = lines_of(run), status(run)
    assert list(lines) == [0, 10, 20, 30, 40]
    assert (found["best_step"], found["best_score"]) == (max(lines, key=lambda step: lines[step]["eval_hits"]), 0.6)
    assert {(each["layout"]["strategy"], each["layout"]["cluster.devices"]) for each in found["launches"]} == {
        ("zero3", 2)
    }
    assert_same_curve(steps_of(run)[:10], steps_of(scored[0])[:10])


def test_a_metric_gets_each_rows_own_columns_from_an_array_on_one_line(quiz, tmp_path):
    rows = tmp_path / "rows.json"
    rows.write_text(json.dumps([{"prompt": f"Say {n}", "response": str(n), "level": f"L{n}"} for n in range(3)]))
    config = compose(str(quiz), [f"data.eval_path={rows}", f"eval.metric={quiz.with_name('metrics.py')}:picky"])
    prepared, store = prepare_held_out(config)
    questions = make_questions(config, store, prepared.folder / "tokenizer", prepared.end_token_ids)
    assert {each.reference: each.row["level"] for each in questions.items} == {"0": "L0", "1": "L1", "2": "L2"}


@pytest.mark.slow
def test_a_metric_that_raises_at_the_end_leaves_a_finished_run(quiz, tmp_path):
    run, metric = tmp_path / "run", f"eval.metric={quiz.with_name('metrics.py')}:picky"
    output = shardwise("train", quiz, "train.steps=2", metric, f"run.dir={run}")
    assert "The model is saved, but has no score" in output and "unseen.jsonl, line 1" in output
    assert status(run)["state"] == "finished"
    assert "unseen.jsonl, line 1: ValueError: unheard of" in shardwise("evaluate", run, expect=1)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (["optim.lr=1"], {}, "has no effect on an evaluation"),
        (["eval.metrc=number"], {}, "eval.metric"),
        (["data.path=seen.jsonl"], {}, "data.eval_path=FILE"),
        (["eval.metric=number"], {}, r"seen\.jsonl, line 1.*has no number"),
        (["eval.metric=gone.py:score"], {}, "no such file"),
        (["cluster.nodes=2"], {}, "Add --submit"),
        ([], {"step": 7}, "no checkpoint of step 7. Choose from 40"),
        ([], {"step": 40, "best": True}, "Give one of them"),
    ],
)
def test_what_evaluate_refuses(unscored, settings, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(str(unscored), settings, **options)
    assert not (unscored / "evaluations").exists()


@pytest.mark.slow
def test_a_labs_choices_and_variables_reach_an_evaluation(unscored, tmp_path):
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval/ours.yaml").write_text("metric: ${kind}")
    with pytest.raises(UserError, match="has no number"):
        evaluate(str(unscored), ["eval=ours", "+kind=number"], config_dirs=[tmp_path])


def test_a_method_that_would_change_nothing_is_refused(quiz):
    with pytest.raises(UserError, match="method=lora has no effect"):
        evaluate(str(quiz.with_name("model")), ["method=lora", f"data.eval_path={quiz.with_name('seen.jsonl')}"])


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("train", "data.eval_path=null eval.patience=2", "eval.patience needs held-out data"),
        ("train", "data.eval_path=null eval.metric=number", "eval.metric needs held-out data"),
        ("sweep", "data.eval_path=null sweep.halving=2 optim.lr=1,2", "sweep.halving needs held-out data"),
        ("train", "eval.metric=bad.py:missing", "no function missing"),
        ("submit", "eval.metric=bad.py:score --dry-run", "KeyError: 'gone'"),
        ("train", "eval.select=bleu", "Choose eval_loss"),
        ("train", "eval.select=eval_loss/other", "eval_loss/seen.jsonl, eval_loss/unseen.jsonl"),
        ("train", "eval.generate=all data.eval_path=raw.jsonl", "For raw text, the loss is the score"),
    ],
)
def test_what_is_refused_before_any_launch(quiz, tmp_path, command, settings, message):
    (tmp_path / "bad.py").write_text("def score(answer, reference, row):\n    return row['gone']")
    save_rows(tmp_path / "raw.jsonl", [{"text": "Paris is the capital."}])
    assert message in " ".join(shardwise(command, quiz, *settings.split(), expect=2, cwd=tmp_path).split())
    assert not (tmp_path / "runs").exists()
