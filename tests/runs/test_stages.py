"""A whole project through the command: SFT, then a preference stage, and what is made of it."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from shardwise.assets import cache_folder
from shardwise.config import compose
from shardwise.data.prepare import prepare
from shardwise.run.metrics import read_evaluations
from tests.objectives.plain import OWN
from tests.processes import WITH_FAULTS, command_line, shardwise, started, wait_until
from tests.runs.project import assert_same_curve, steps_of
from tests.tiny import save_rows

PAIRS = [
    {
        "prompt": f"What is {n}?",
        "chosen": f"<plan>{n}</plan> four",
        "rejected": "Paris " * (1 + n % 3),
        "margin": n / 50,
    }
    for n in range(44)
]
HERE = ("hardware=cpu", "cluster.env.OMP_NUM_THREADS=1")


class Stages:
    def __init__(self, folder, base):
        self.folder, self.base, self.first = folder, base, folder / "sft"
        self.pairs = save_rows(folder / "pairs.jsonl", PAIRS[:40])
        held_out = save_rows(folder / "held_out.jsonl", PAIRS[40:])
        self.data = (f"data.path={self.pairs}", f"data.eval_path={held_out}", "train.steps=4", "optim.lr=3e-3", *HERE)
        replies = ("data.columns.prompt=prompt", "data.columns.response=chosen", "model.new_tokens=[<plan>,</plan>]")
        shardwise(
            "train", f"model={base}", *self.data, *replies, "method=lora", "method.rank=4", f"run.dir={self.first}"
        )
        self.output = self.train("dpo")

    def settings(self, name, *more):
        return (f"model={self.first}", "objective=dpo", *self.data, f"run.dir={self.folder / name}", *more)

    def train(self, name, *more, **options):
        return shardwise("train", *self.settings(name, *more), **options)

    def logprobs(self, model):
        """Of the held-out pairs' sides, by plain transformers."""
        store, found = prepare(compose(None, self.settings("dpo"))).tokens.eval, []
        for tokens, labels in store.sequences(range(len(store))):
            loss = model(torch.tensor(tokens)[None].long(), labels=torch.tensor(labels)[None].long()).loss
            found.append(-loss.item() * (labels >= 0).sum())
        return torch.tensor(found).view(-1, 2)


@pytest.fixture(scope="module")
def stages(tmp_path_factory, chat_recipe):
    return Stages(tmp_path_factory.mktemp("stages"), chat_recipe.parent / "model")


def test_the_second_stage_holds_both_and_its_reference_is_the_first(stages):
    run, lines = stages.folder / "dpo", steps_of(stages.folder / "dpo")
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert "The first loss is 0.6931" in stages.output
    assert lines[-1]["reward_accuracy"] == 1 and lines[-1]["reward_margin"] > 0

    first, second = (AutoPeftModelForCausalLM.from_pretrained(each / "model") for each in (stages.first, run))
    merged = AutoModelForCausalLM.from_pretrained(shardwise("export", run, "--merge").split()[-1])
    before, after = stages.logprobs(first), stages.logprobs(second)
    torch.testing.assert_close(stages.logprobs(merged), after, atol=1e-4, rtol=0)
    rows = second.get_input_embeddings().weight[-2:]
    assert not torch.allclose(rows[0], rows[1]), "the new tokens' rows were not trained"
    margins = 0.1 * (after - before) @ torch.tensor([1, -1.0], dtype=after.dtype)
    expected = {
        "loss": -torch.nn.functional.logsigmoid(margins).mean().item(),
        "reward_margin": margins.mean().item(),
        "reward_accuracy": 1,
        "chosen_logprob": after[:, 0].mean().item(),
        "rejected_logprob": after[:, 1].mean().item(),
    }
    start, *_, last = read_evaluations(run / "metrics.jsonl")
    assert {name: last[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert start["eval_chosen_logprob"] == pytest.approx(before[:, 0].mean().item(), abs=1e-4)

    scores = json.loads(shardwise("evaluate", run, "--best", "--json", "eval.generate=2", stderr=subprocess.DEVNULL))
    assert {name: scores["tuned"][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert (scores["base"]["loss"], scores["base"]["reward_accuracy"]) == (pytest.approx(math.log(2)), 0.5)
    assert all(
        json.loads(line)["reference"].startswith("<plan>")
        for line in Path(scores["predictions"]).read_text().splitlines()
    )
    page = (run / "report.html").read_text()
    assert all(title in page for title in ("Reward accuracy", "Log-probability of a reply", "Held-out reward_margin"))


def test_a_stop_within_the_reference_loses_nothing(stages, tmp_path, monkeypatch):
    cache = shutil.copytree(
        cache_folder(), tmp_path / "cache", symlinks=True, ignore=shutil.ignore_patterns("reference")
    )
    monkeypatch.setenv("SHARDWISE_CACHE", str(cache))
    run, slow = stages.folder / "stopped", (WITH_FAULTS, "cluster.env.STALLS=0:evaluation:0:1")
    with started(command_line("train", *stages.settings("stopped", *slow))) as command:
        wait_until(lambda: any(run.glob("launch/reference/training/*.bin")) or command.poll() is not None)
        (run / "stop").write_text("request")
        output = command.communicate(timeout=120)[0]
    done = 16 * len(list(run.glob("launch/reference/training/*.bin")))
    assert 0 < done < 40 and not steps_of(run), output
    shutil.rmtree(cache / "reference")

    output = stages.train("stopped", "strategy=zero3", "cluster.devices=2", "run.stop_after=2")
    assert f"40 training examples: {40 - done} computed now" in output
    shutil.rmtree(cache / "reference")
    assert "Scoring the reference" not in stages.train(
        "stopped", "strategy=fsdp_full_shard", "cluster.devices=2", "parallel.context=2"
    )
    assert_same_curve(steps_of(run), steps_of(stages.folder / "dpo"))
    layouts = [launch["layout"] for launch in json.loads((run / "run.json").read_text())["launches"]]
    assert [(each["strategy"], each["cluster.devices"]) for each in layouts[1:]] == [
        ("zero3", 2),
        ("fsdp_full_shard", 2),
    ]

    shutil.rmtree(run / "launch/reference")
    assert "is gone" in stages.train("stopped", "train.steps=5", expect=2)


def test_a_stage_after_qlora_continues_when_the_project_has_moved(chat_recipe, tmp_path):
    (old := tmp_path / "old").mkdir()
    save_rows(old / "pairs.jsonl", PAIRS[:8])
    shutil.copytree(chat_recipe.parent / "model", old / "base")
    settings = ("data.path=pairs.jsonl", "train.steps=2", "optim.lr=1e-2", *HERE)
    first = ("model=./base", "objective=orpo", "method=qlora", "model.config.rope_theta=7", "run.dir=first")
    shardwise("train", *settings, *first, cwd=old)
    shardwise("train", *settings, "model=first", "objective=simpo", "run.dir=second", "run.stop_after=1", cwd=old)
    shardwise("train", "second", cwd=(new := old.rename(tmp_path / "new")))
    state = json.loads((new / "second/run.json").read_text())
    assert (state["state"], state["launches"][-1]["from_step"]) == ("finished", 1)
    assert (state["learned"]["method.name"], state["learned"]["model.config.rope_theta"]) == ("qlora", 7)


@pytest.mark.slow
def test_a_halving_sweep_shares_the_reference(stages):
    settings = stages.settings("sweep", "objective.beta=0.1,1", "sweep.halving=2")
    assert "eval.select=reward_accuracy" in shardwise("sweep", *settings, expect=2)
    shardwise("sweep", *settings, "eval.select=reward_accuracy")
    status = json.loads(shardwise("status", stages.folder / "sweep", "--json"))
    assert status["metric"] == "eval_reward_accuracy"
    assert [trial["state"] for trial in status["trials"]] == ["finished", "stopped"]
    logs = "".join(path.read_text() for path in (stages.folder / "sweep").glob("*/logs/*.log"))
    assert logs.count("40 training examples: 0 computed now") == 2 and "Scoring the reference" not in logs


@pytest.mark.slow
def test_an_own_objective_in_full_after_lora_and_a_third_stage(stages):
    (own := stages.folder / "own.py").write_text(OWN)
    settings = (f"objective={own}:curved", "method=full")
    stages.train("own", *settings, "run.stop_after=2")
    assert "has not finished: it is at step 2 of 4" in stages.train("next", f"model={stages.folder / 'own'}", expect=2)
    own.write_text(f"{OWN}\n# changed")
    assert "own.py, has changed" in stages.train("own", *settings, expect=2)
    own.write_text(OWN)
    stages.train("own", *settings)
    stages.train("next", f"model={stages.folder / 'own'}", "objective=kto", "eval.prompts=Hello")

    dpo, in_full, kto = (read_evaluations(stages.folder / name / "metrics.jsonl") for name in ("dpo", "own", "next"))
    assert in_full[0]["eval_chosen_logprob"] == pytest.approx(dpo[0]["eval_chosen_logprob"], abs=1e-4)
    assert kto[0]["eval_chosen_logprob"] == pytest.approx(in_full[-1]["eval_chosen_logprob"], abs=1e-4)
    assert kto[0]["eval_loss"] == 0.5 > kto[-1]["eval_loss"]
    assert json.loads((stages.folder / "next/samples.json").read_text())
