import sys

import pytest

import shardwise
from shardwise.commands.chat import Chat
from tests.chat_project import ANSWERS
from tests.processes import run


def test_importing_loads_nothing_and_plan_stays_both_a_function_and_a_package():
    program = """
import sys, shardwise
assert not {"pydantic", "numpy", "typer"} & set(sys.modules)
import shardwise.hardware.machine as machine
from shardwise import plan
assert plan(None, {"model": "llama3_8b", "hardware": "h100_80gb"}).parameters == 8_030_261_248
assert shardwise.hardware.machine is machine and not {"torch", "matplotlib"} & set(sys.modules)
"""
    result = run([sys.executable, "-c", program])
    assert result.returncode == 0, result.stdout


def test_python_values_mean_what_they_do_on_the_command_line():
    values = {"compute": {"fused_loss": False}, "eval.prompts": ["a, b", "é"], "checkpoint.every_minutes": None}
    result = shardwise.plan(overrides=values | {"model": "smollm2_135m", "hardware": "a100_80gb", "optim.lr": 1e-5})
    config = result.candidates[0].config
    assert isinstance(result, shardwise.Plan)
    assert (config.compute.fused_loss, config.eval.prompts, config.optim.lr) == (False, ["a, b", "é"], 1e-5)
    assert config.checkpoint.every_minutes is None


@pytest.mark.parametrize("name", ["train", "submit", "plan"])
def test_a_mistake_raises_user_error(name):
    with pytest.raises(shardwise.UserError, match=r"Did you mean optim\.lr"):
        getattr(shardwise, name)(None, ["optim.lrr=1"])


def test_submit_returns_its_scripts(chat_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(chat_recipe.parent / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    result = shardwise.submit(chat_recipe, {"run.dir": tmp_path / "run"}, dry_run=True)
    assert isinstance(result, shardwise.Submitted)
    assert result.scripts == [tmp_path / "run/launch/job.sbatch"]


@pytest.mark.slow
def test_train_returns_the_finished_run_and_chat_loads_its_adapter(chat_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(chat_recipe.parent / "cache"))
    prompt = next(iter(ANSWERS))
    result = shardwise.train(chat_recipe, {"run.dir": tmp_path / "run", "method": "lora", "eval.prompts": [prompt]})
    assert (result.state, result.step, result.model_dir) == ("finished", 60, tmp_path / "run/model")
    assert "Sample answers" in (result.dir / "report.html").read_text()
    (sample,) = result.samples
    assert Chat(result.dir).say(prompt, max_tokens=80) == sample["after"] != sample["before"]
