import os
import sys

import pytest
from omegaconf import OmegaConf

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


@pytest.mark.parametrize("name", ["train", "submit", "plan", "sweep"])
def test_a_mistake_raises_user_error(name):
    with pytest.raises(shardwise.UserError, match=r"Did you mean optim\.lr"):
        getattr(shardwise, name)(None, ["optim.lrr=1,2"])


def test_none_stands_for_no_overrides_and_no_config_dir(tmp_path):
    planned = shardwise.plan("lora_24gb", None, config_dir=None)
    assert planned.candidates[0].config == shardwise.plan("lora_24gb").candidates[0].config
    with pytest.raises(shardwise.UserError, match="neither a run nor a model"):
        shardwise.evaluate(tmp_path, None, config_dir=None)
    with pytest.raises(shardwise.UserError, match="does not exist"):
        shardwise.launch(tmp_path / "absent.py", None, None, arguments=None, config_dir=None)


def test_sweep_is_a_function_whichever_is_imported_first():
    program = "from shardwise.sweep.start import sweep; import shardwise; print(shardwise.sweep.__module__)"
    assert run([sys.executable, "-c", program]).stdout == "shardwise.python\n"


def test_a_dictconfig_is_a_recipe_or_overrides():
    def planned(*arguments):
        return shardwise.plan(*arguments).candidates[0].config

    shell = {"cluster": {"setup": ["echo ${HOME}"]}}
    whole = OmegaConf.create({"defaults": ["lora_24gb"], "method": {"alpha": "${method.rank}", "rank": 4}} | shell)
    config = planned(whole, ["method.rank=2"])
    assert (config.hardware.name, config.method.alpha, config.cluster.setup) == ("rtx_4090", 2, ["echo ${HOME}"])
    part = OmegaConf.create({"model": {"size": 3}, "ours": {"train.seed": "${model.size}"} | shell}).ours
    for config in (planned(part), planned("lora_24gb", part)):
        assert (config.train.seed, config.cluster.setup) == (3, ["echo ${HOME}"])
    ours = {"method": {"alpha": "${times:2,${.rank}}"}, "run": {"dir": "${root}/${ours.method.rank}-${now:%f}"}}
    OmegaConf.register_new_resolver("times", lambda a, b: a * b, replace=True)
    part = OmegaConf.create({"root": "/r", "ours": ours}).ours
    config = planned(part, ["method.rank=4", "method=lora"])
    assert config.method.alpha == 8 and config.run.dir.startswith("/r/4-")
    assert planned(part, ["method.rank=4"]).run.dir == config.run.dir
    assert planned(None, {"eval.prompts": OmegaConf.create(["it's", "a\nb"])}).eval.prompts == ["it's", "a\nb"]
    with pytest.raises(shardwise.UserError, match="UNSET_HERE is not set"):
        planned(
            OmegaConf.create({"data": {"path": "${oc.env:UNSET_HERE}"}, "ours": {"data.path": "${data.path}"}}).ours
        )
    with pytest.raises(shardwise.UserError, match=r"cluster\.time=43200.*in quotes"):
        planned(OmegaConf.create("cluster: {time: 12:00:00}"))


def test_a_mapping_sweeps_only_what_stands_under_sweep(chat_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(chat_recipe.parent / "cache"))
    values = {
        "run.dir": tmp_path / "a,b",
        "monitor.project": "a, b",
        "sweep": {"optim.lr": [1e-4, 1e-3], "parallel": 1},
    }
    result = shardwise.sweep(chat_recipe, values, dry_run=True)
    assert isinstance(result, shardwise.SweepStatus) and result.dir == tmp_path / "a,b"
    assert sorted(trial.overrides["optim.lr"] for trial in result.trials) == ["0.0001", "0.001"]
    assert all("project: a, b" in (trial.dir / "config.yaml").read_text() for trial in result.trials)


HYDRA_PROGRAM = """
import hydra, shardwise
from hydra.core.hydra_config import HydraConfig

@hydra.main(".", "config", version_base="1.3")
def main(config):
    run = shardwise.train(config.tuning)
    scores, merged = shardwise.evaluate(config.tuning), shardwise.export(config.tuning, merge=True)
    is_inside = merged.is_relative_to(HydraConfig.get().runtime.output_dir)
    print(run.step, scores.step, is_inside, hydra.compose("config").steps)

main()
"""


@pytest.mark.slow
def test_a_users_hydra_program_trains_evaluates_and_exports(chat_recipe, tmp_path):
    tuning = {"defaults": [str(chat_recipe)], "method": "lora", "train": {"steps": "${steps}"}}
    tuning |= {"run": {"dir": "${hydra:runtime.output_dir}/run"}}
    OmegaConf.save({"steps": 9, "tuning": tuning}, tmp_path / "config.yaml")
    (tmp_path / "main.py").write_text(HYDRA_PROGRAM)
    env = os.environ | {"SHARDWISE_CACHE": str(chat_recipe.parent / "cache")}
    result = run([sys.executable, "main.py", "steps=2"], cwd=tmp_path, env=env)
    assert result.stdout.splitlines()[-1] == "2 2 True 9", result.stdout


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
