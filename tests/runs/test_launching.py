"""From the command to the workers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from shardwise.config import compose
from shardwise.engines.zero.settings import deepspeed_settings
from shardwise.spec.layout import Layout
from shardwise.spec.tables import STRATEGIES
from shardwise.stored.describe import model_architecture
from tests.processes import REPOSITORY, SHARDWISE, run, run_module, shardwise, started
from tests.runs.project import assert_same_curve, status, steps_of
from tests.tiny import save_model


@pytest.mark.slow
def test_two_runs_at_once_in_an_unactivated_and_hostile_environment(project, tmp_path):
    hostile = tmp_path / "home/accelerate/default_config.yaml"
    hostile.parent.mkdir(parents=True)
    hostile.write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nmixed_precision: fp16\n")
    (tmp_path / "torch.py").write_text("raise SystemExit('imported from the working folder')")
    env = os.environ | {"PATH": os.defpath, "HF_HOME": str(tmp_path / "home"), "ACCELERATE_USE_CPU": "true"}
    train = [SHARDWISE, "train", project.recipe, "cluster.devices=2", "run.stop_after=4"]
    with (
        started([*train, "strategy=zero3", "run.dir=a"], env=env, cwd=tmp_path) as first,
        started([*train, "strategy=ddp", "run.dir=b"], env=env, cwd=tmp_path) as second,
    ):
        for command in (first, second):
            output = command.communicate(timeout=300)[0]
            assert command.returncode == 0, output
            assert "step 1/100000  loss 5." in output
    for name in "ab":
        assert_same_curve(steps_of(tmp_path / name), project.unbroken(4))
        log = next((tmp_path / name).glob("logs/*.log")).read_text()
        assert "FutureWarning" not in log
        assert log.endswith("[shardwise] Stopped, with step 4 saved. The same command resumes the run.\n")


def test_a_dry_run_starts_nothing_and_its_script_runs_by_hand(project, tmp_path):
    folder = tmp_path / "run"
    output = project.train(folder, "--dry-run", "strategy=zero1", "optim.max_grad_norm=0.5", "train.steps=2")
    assert f"bash {folder}/launch/run.sh" in output
    assert (status(folder)["state"], steps_of(folder)) == ("created", [])
    settings = json.loads((folder / "launch/deepspeed.json").read_text())
    assert (settings["zero_optimization"]["stage"], settings["gradient_clipping"]) == (1, 0.5)

    result = run(["bash", folder / "launch/run.sh"])
    assert result.returncode == 0, result.stdout
    found = status(folder)
    assert (found["state"], found["step"]) == ("finished", 2)
    assert found["launches"][0]["predicted"]["memory_gib"]
    assert found["launches"][0]["measured"]["peak_memory_gib"] > 0


def test_the_first_releases_script_needs_no_supervisor(project, tmp_path):
    project.train(tmp_path / "run", "--dry-run", "train.steps=2")
    script, accelerate = tmp_path / "run/launch/run.sh", "accelerate.commands.accelerate_cli"
    script.write_text(re.sub(r"(?s)shardwise.launchers.supervisor.*? accelerate", accelerate, script.read_text()))
    assert "shardwise.launchers" not in script.read_text()
    (tmp_path / "run/stop").touch()
    assert "cannot end a hang" in run(["bash", script]).stdout
    assert (status(tmp_path / "run")["state"], (tmp_path / "run/stop").exists()) == ("stopped", False)
    assert run(["bash", script]).returncode == 0
    state = json.loads((tmp_path / "run/run.json").read_text())
    assert (state["state"], state["step"], state["launches"][-1]["reason"]) == ("finished", 2, "finished")
    assert (tmp_path / "run/report.html").is_file()


def test_a_worker_refuses_the_wrong_number_of_ranks(project, tmp_path):
    project.train(tmp_path / "run", "--dry-run", "cluster.devices=2")
    result = run_module("shardwise.worker", "--local_rank=0", tmp_path / "run")
    assert result.returncode == 1
    assert "started 0 ranks, not 2" in result.stdout


@pytest.mark.slow
def test_a_failing_rank_shows_its_own_error_and_the_log(project, tmp_path):
    hook = tmp_path / "sitecustomize.py"
    hook.write_text(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    import torch\n"
        "    torch.optim.AdamW.step = lambda self: {}['the real cause']\n"
    )
    output = project.train(tmp_path / "run", "cluster.devices=2", f"cluster.env.PYTHONPATH={tmp_path}", expect=1)
    assert "Error: KeyError on rank 1: 'the real cause'" in output
    assert "Traceback" not in output
    assert f"The whole log is {next((tmp_path / 'run/logs').glob('*.log'))}" in output


@pytest.mark.slow
def test_auto_steps_down_after_running_out_of_memory(project, tmp_path):
    """The ranks get a device too small to train without checkpointing, which the plan cannot know."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if 'RANK' in os.environ and 'gradient_checkpointing: none' in open('../config.yaml').read():\n"
        "    import torch\n"
        "    torch.nn.Embedding.forward = lambda self, tokens: torch.empty(2**60, dtype=torch.uint8)\n"
    )
    settings = ["compute.micro_tokens=auto", "run.stop_after=4", f"cluster.env.PYTHONPATH={tmp_path}"]
    assert "Out of memory. Continuing with a leaner layout" in project.train(tmp_path / "run", *settings, timeout=600)
    assert_same_curve(steps_of(tmp_path / "run"), project.unbroken(4))


@pytest.mark.system
def test_nvme_offload_ignores_a_stale_build_lock_and_cleans_up(project, tmp_path):
    from torch.utils.cpp_extension import get_default_build_root

    root = os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root()
    with FileLock(Path(root) / "shardwise.lock"):  # not in the middle of another test's build
        next(Path(root).glob("**/async_io")).joinpath("lock").touch()
    model, swap = save_model(tmp_path / "wide", intermediate_size=16384), tmp_path / "swap"
    swap.mkdir()
    nvme = [f"model={model}", "strategy=zero3", "offload=nvme", f"offload.path={swap}", "compute.precision=bf16"]
    with project.training(tmp_path / "run", *nvme) as command:
        assert list(swap.glob("shardwise-*/**/*.swp"))
        command.terminate()
        assert command.wait(120) == 143
    assert status(tmp_path / "run")["checkpoint_step"] >= 2
    assert not list(swap.iterdir())


def test_swap_buffers_cover_the_largest_parameter(tmp_path):
    config = compose(
        None, ["model=llama3_8b", "strategy=zero3", "offload=nvme", "offload.path=/x", "cluster.devices=1"]
    )
    model = model_architecture(config.model)
    settings = deepspeed_settings(config, Layout(STRATEGIES["zero3"], offload="nvme"), model)
    assert settings["zero_optimization"]["offload_param"]["buffer_size"] >= 128_256 * 4096


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("strategy=zero4", "Did you mean zero3?"),
        ("train.step=3", "Did you mean train.steps?"),
        ("data.path=missing.jsonl", "missing.jsonl"),
        ("model=./missing", "no such folder"),
        ("model=nobody/nothing", "model.name=nobody/nothing"),
        ("hardware=h100_80gb cluster.devices=64", "this machine has"),
        ("offload=nvme offload.path=swap strategy=zero2", "Use strategy=zero3 offload=nvme"),
        ("offload=nvme offload.path=swap strategy=zero3", "is not a folder"),
        ("strategy=fsdp_full_shard parallel.tensor=3 cluster.devices=3", "Choose from 1, 2."),
        ("model.balancing_loss=0.1", "has none"),
    ],
)
def test_a_mistake_exits_2_before_anything_is_written(project, tmp_path, settings, message):
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert message in project.train(tmp_path / "run", *settings.split(), expect=2, env=env, cwd=tmp_path)
    assert not (tmp_path / "run").exists()


def test_an_unsupported_architecture_is_named_and_its_code_is_not_run(project, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}')
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "is of the type novel" in project.train(tmp_path / "run", f"model={tmp_path}", expect=2)
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_is_not_a_run_is_left_alone(project, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "is not a run" in project.train(tmp_path, expect=2)
    for command in ("status", "stop", "export"):
        assert "is not a run folder" in shardwise(command, tmp_path, expect=2)
    assert (tmp_path / "config.yaml").read_text() == "mine"


@pytest.mark.parametrize("arguments", ["--help", "train --help", "train strategy=zero4", "recipes", "status RUN"])
def test_quick_commands_do_not_load_torch(project, arguments):
    program = (
        "import atexit, sys\n"
        "atexit.register(lambda: print('loaded:', sorted({'torch', 'transformers'} & set(sys.modules))))\n"
        "from shardwise.cli import main; main()"
    )
    words = [project.stopped_run if word == "RUN" else word for word in arguments.split()]
    assert run([sys.executable, "-c", program, *words]).stdout.count("loaded: []") == 1


@pytest.mark.slow
def test_a_wheel_runs_outside_the_checkout(project, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, REPOSITORY], check=True, capture_output=True)
    site, (wheel,) = tmp_path / "site", tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel], check=True)
    options = {"env": os.environ | {"PYTHONPATH": str(site)}, "cwd": tmp_path}
    where = run([sys.executable, "-c", "from shardwise.assets import *; print(asset_folder('conf'))"], **options)
    assert where.stdout.startswith(str(site))
    assert (site / "shardwise/_assets/recipes/demo.jsonl").is_file()
    assert (site / "shardwise/data/plain.jinja").is_file()
    assert "demo" in shardwise("recipes", **options)
    assert "Finished after 2 steps" in project.train(tmp_path / "run", "train.steps=2", **options)
