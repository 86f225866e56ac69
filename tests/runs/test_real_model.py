"""The demo's whole path on the real model, cut to a few steps."""

import json

import pytest

from shardwise.run.metrics import read_evaluations
from tests.processes import shardwise
from tests.runs.project import status, steps_of


@pytest.mark.slow
def test_the_demo_learns_and_its_model_stops_on_the_templates_end_token(tmp_path):
    from transformers import AutoTokenizer

    run = tmp_path / "run"
    fewer = ["train.steps=10", "eval.every_steps=10", "eval.generate=6"]
    output = shardwise("train", "demo", *fewer, "hardware=cpu", f"run.dir={run}", cold=True, timeout=800)
    steps, found = steps_of(run), status(run)
    assert found["eval_loss"] < 0.1 * steps[0]["loss"]
    assert all(step["computed_tokens"] < 0.8 * step["tokens"] for step in steps)  # the template's system prompt
    for sample in found["samples"]:
        assert f"After:  {sample['after']}" in output
        assert sample["after"].startswith("sbatch --nodes=")
        assert "\n" not in sample["after"]
        assert "sbatch" not in sample["before"]
    assert len(found["samples"]) == 2
    base, *_, tuned = read_evaluations(run / "metrics.jsonl")
    assert base["eval_exact_match"] == 0 < tuned["eval_exact_match"]
    assert f"{tuned['eval_exact_match']:.1%} (" in output
    end_token = AutoTokenizer.from_pretrained(run / "model").convert_tokens_to_ids("<|im_end|>")
    assert json.loads((run / "model/generation_config.json").read_text())["eos_token_id"] == [end_token]
