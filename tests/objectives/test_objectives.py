import math
import re

import numpy as np
import pytest

from shardwise.commands.pipeline import Pipeline
from shardwise.config import compose
from shardwise.engines.base import NotFiniteError
from shardwise.errors import RunError, UserError
from tests.objectives.plain import pair_rows, verdict_rows
from tests.objectives.trainers import trainer_of
from tests.processes import REPOSITORY
from tests.tiny import save_model, save_rows, token_rows


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("objectives") / "base")


def curve(trainer, steps=2):
    return [value for result in map(trainer.step, range(1, steps + 1)) for value in (result.loss, result.grad_norm)]


@pytest.mark.parametrize("objective", ["sft", "dpo objective.sft_weight=1", "orpo", "simpo"])
def test_a_weight_of_two_is_the_example_twice(base, tmp_path, objective):
    rows = token_rows(4) if objective == "sft" else pair_rows(4)
    rows, settings = (
        [row | {"w": weight} for row, weight in zip(rows, (2, 1, 0, 1), strict=True)],
        f"objective={objective}".split(),
    )
    settings += ["train.steps=2", "optim.lr=1e-3", "data.columns.ignore=w"]
    twice = trainer_of(base, save_rows(tmp_path / "a.jsonl", [rows[0], *rows[:2], rows[3]]), *settings)
    weighted = trainer_of(base, save_rows(tmp_path / "b.jsonl", rows), *settings[:-1], "data.columns.weight=w")
    assert len(weighted.train) == 3
    assert curve(weighted) == pytest.approx(curve(twice), rel=1e-5)


def test_a_reference_of_other_weights_is_noticed_at_the_first_step(base, tmp_path):
    trainer = trainer_of(base, save_rows(tmp_path / "rows.jsonl", pair_rows(4)), "objective=dpo")
    trainer.train.reference *= np.resize([1.01, 1], len(trainer.train.reference))
    with pytest.raises(RunError, match="differ from the stored reference"):
        trainer.step(1)


def test_a_models_own_dropout_is_off(tmp_path):
    noisy = save_model(tmp_path / "noisy", attention_dropout=0.5)
    result = trainer_of(noisy, save_rows(tmp_path / "rows.jsonl", pair_rows(8)), "objective=dpo").step(1)
    assert result.loss == pytest.approx(math.log(2), abs=1e-6)
    assert result.computed_tokens < result.tokens


def test_kto_keeps_each_partner_and_reports_a_step_of_one_kind(base, tmp_path):
    rows = [row | {"label": True} for row in verdict_rows(7)]
    data = save_rows(tmp_path / "rows.jsonl", rows)
    trainer = trainer_of(base, data, "objective=kto", "train.batch_size=4", "train.shuffle=true", "train.epochs=2")
    for step in (1, 2):
        examples = trainer.steps.examples(step)
        assert trainer.train.partners[examples].tolist() == examples[-1:] + examples[:-1]
    first, *_, last = map(trainer.step, range(1, 5))
    assert first.loss == pytest.approx(0.5, abs=1e-6)
    assert last.measures.keys() == {"reward_accuracy", "reward_margin", "chosen_logprob"}


def test_the_example_in_the_docs_is_dpo_with_a_margin(base, tmp_path):
    source = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/preferences.md").read_text(), re.DOTALL)[1]
    (tmp_path / "losses.py").write_text(source)
    rows = [row | {"score_chosen": 7, "score_rejected": 7} for row in pair_rows(8)]
    data, settings = save_rows(tmp_path / "rows.jsonl", rows), ["train.steps=3", "optim.lr=1e-3"]
    own, dpo = (
        trainer_of(base, data, f"objective={name}", *settings) for name in (f"{tmp_path}/losses.py:margin_dpo", "dpo")
    )
    assert curve(own, 3) == pytest.approx(curve(dpo, 3), rel=1e-6)


def test_an_own_objective_on_single_replies_needs_no_reference(base, tmp_path):
    (tmp_path / "own.py").write_text(
        "def scaled(each):\n    return -each.row['Reward'] * each.logprobs.sum() / each.label_counts.sum()"
    )
    rows = [row | {"Reward": reward} for row, reward in zip(token_rows(2), (1, -1), strict=True)]
    trainer = trainer_of(base, save_rows(tmp_path / "rows.jsonl", rows), f"objective={tmp_path}/own.py:scaled")
    losses = trainer.losses([0, 1], trainer.data.train.__getitem__)
    first, second = losses / [sum(label >= 0 for label in row["labels"]) for row in rows]
    result = trainer.step(1)
    assert trainer.train.reference is None
    assert (result.loss, result.measures) == (pytest.approx((first - second) / 2, abs=1e-6), {})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_own_objective_that_fails_later_changes_nothing(base, tmp_path, caplog, precision):
    (tmp_path / "own.py").write_text("def f(example):\n    return -example.logprobs[0] * example.row['w']")
    rows = pair_rows(3)
    del rows[2]["w"]
    settings = f"objective={tmp_path}/own.py:f", f"compute.precision={precision}"
    trainer = trainer_of(base, save_rows(tmp_path / "rows.jsonl", rows), *settings)
    before = trainer.losses([0], trainer.data.train.__getitem__)
    with pytest.raises(NotFiniteError, match=r"^The objective fails.*run.skip_steps=1"):
        trainer.step(1)
    assert "rows.jsonl, line 3: KeyError: 'w', in its line 2" in caplog.text
    assert trainer.losses([0], trainer.data.train.__getitem__).tolist() == before.tolist()


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (None, "there is no such file"),
        ("import nowhere", "cannot be imported: ModuleNotFoundError"),
        ("def f(example:", "cannot be imported: SyntaxError"),
        ("def g(example): pass", "has no function f"),
        ("def f(): pass", "Write it as: def f(example)"),
        ("def f(example): return -example.logprobs", "a tensor of shape (2,)"),
        ("def f(example): return 1.0", "returns 1.0, and not a scalar tensor"),
        ("def f(example): return example.logprobs.sum().detach()", "gives no gradient"),
        ("def f(example): return example.logprobs.sum() * 0", "gives no gradient"),
        ("def f(example): return example.reference_logprobs.sum()", "gives no gradient"),
        ("def f(example): return example.logprobs.exp().mul_(2).sum()", "no gradient: one of the variables"),
        ("def f(example): return example.logprobs.sum().log()", "is not finite"),
        ("def f(example): return example.logprobs.sum() * example.row['nope']", "line 1: KeyError: 'nope'"),
    ],
)
def test_a_broken_objective_is_refused_before_any_launch(base, tmp_path, source, said):
    if source:
        (tmp_path / "own.py").write_text(source)
    settings = [f"model={base}", f"data.path={save_rows(tmp_path / 'rows.jsonl', pair_rows(4))}", "hardware=cpu"]
    with pytest.raises(UserError, match=re.escape(said)):
        Pipeline().prepare(compose(None, [*settings, f"objective={tmp_path}/own.py:f", f"run.dir={tmp_path}/run"]))


def test_an_own_objective_selects_by_rewards_only_on_pairs(base, tmp_path):
    (tmp_path / "own.py").write_text("def f(example):\n    return -example.logprobs[0]")
    settings = [f"model={base}", f"objective={tmp_path}/own.py:f", f"run.dir={tmp_path}/run", "hardware=cpu"]
    settings += ["data.eval_fraction=0.25", "eval.select=reward_margin"]
    Pipeline().prepare(compose(None, [*settings, f"data.path={save_rows(tmp_path / 'pairs.jsonl', pair_rows(8))}"]))
    with pytest.raises(UserError, match=r"measured on pairs.*rows\.jsonl, line"):
        Pipeline().prepare(compose(None, [*settings, f"data.path={save_rows(tmp_path / 'rows.jsonl', token_rows(8))}"]))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("objective=ppo", "or your own function as FILE.py:NAME"),
        ("objective=own.py", "FILE.py:NAME"),
        ("objective.beta=0.2", "no effect on objective=sft"),
        ("objective=orpo objective.loss=ipo", "It is for dpo."),
        ("objective=kto objective.sft_weight=1", "It is for dpo or simpo."),
        ("objective=dpo method=lora method.dropout=0.1", "method.dropout=0"),
        ("objective=kto train.batch_size=1", "2 or more"),
        ("objective=dpo data.train_on=all", "compares replies"),
        ("objective=dpo data.columns.response=a", "data.columns.chosen"),
        ("data.columns.chosen=a data.columns.rejected=b", "Set objective=dpo"),
        ("data.eval_fraction=0.1 eval.select=reward_accuracy", "is not measured"),
        ("optim.schedule=constant optim.min_lr_ratio=0.1", "no effect"),
        ("optim.decay_ratio=0.5", "It is for wsd"),
        ("optim.betas=0.9", "optim.betas"),
        ("optim.betas=0.9,1", "optim.betas"),
    ],
)
def test_a_setting_without_effect_is_refused(settings, said):
    with pytest.raises(UserError, match=re.escape(said)):
        compose(None, settings.split())


def test_each_objective_has_its_own_rate():
    settings = (
        "",
        "method=lora",
        "objective=dpo",
        "objective=dpo method=qlora",
        "objective=orpo",
        "objective=dpo optim.lr=3",
    )
    assert [compose(None, each.split()).optim.lr for each in settings] == [2e-5, 2e-4, 1e-6, 1e-5, 8e-6, 3]


def test_adams_settings_reach_the_optimizer(base, tmp_path):
    data = save_rows(tmp_path / "rows.jsonl", token_rows(2))
    defaults = trainer_of(base, data, "optim.betas=0.8,0.95", "optim.eps=1e-6").engine.optimizer.defaults
    assert (defaults["betas"], defaults["eps"]) == ((0.8, 0.95), 1e-6)
