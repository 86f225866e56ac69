"""A program written against a release keeps working. Add to these tests, and never change what they hold."""

import json
import signal
from pathlib import Path

import pytest
import yaml

from shardwise.config import compose
from shardwise.config.sweep import compose_sweep
from tests.processes import SHARDWISE, shardwise, started, wait_until
from tests.release.surface import FULL, PARTS, PROJECT

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())

CHOICES = {
    "model": "llama2_13b llama2_70b llama2_7b llama3_1b llama3_3b llama3_405b llama3_70b llama3_8b mistral_7b "
    "mistral_7b_v01 mistral_nemo mixtral_8x7b qwen2_5_7b qwen3_4b qwen3_8b smollm2_135m tinyllama_1b",
    "method": "full lora qlora",
    "strategy": "auto ddp fsdp_full_shard fsdp_hybrid_shard fsdp_no_shard fsdp_shard_grad_op zero0 zero1 zero2 zero3",
    "offload": "cpu cpu_optimizer none nvme",
    "cluster": "kempner leonardo local slurm",
    "hardware": "a100_40gb a100_64gb a100_80gb a10g auto b200 cpu h100_80gb h100_96gb h100_pcie h200 l4 l40s mi250x "
    "mi300x rtx_4090 v100_16gb v100_32gb",
    "data.overflow": "drop truncate error",
    "data.train_on": "replies last_reply all",
    "data.message_weights": "use ignore",
    "optim.schedule": "constant linear cosine",
    "parallel.schedule": "auto layerwise gpipe 1f1b interleaved",
    "compute.precision": "auto fp32 bf16 pure_bf16",
    "compute.gradient_checkpointing": "auto none selective full true false",
    "compute.compile": "true false",
    "cluster.gpu_option": "gpus-per-node gres none",
    "monitor.trackers": "tensorboard wandb mlflow",
}


def flat(settings, prefix=""):
    if not isinstance(settings, dict) or not settings:
        return {prefix[:-1]: settings}
    return {key: value for name, inner in settings.items() for key, value in flat(inner, f"{prefix}{name}.").items()}


@pytest.mark.parametrize("part", PARTS)
def test_every_released_name_is_still_there(released, part):
    assert set(RELEASED[part]) - set(PARTS[part]()) == set()


def test_every_released_key_is_taken_and_keeps_its_value():
    """A run's config.yaml has them all."""
    settings = flat(yaml.safe_load((PROJECT / FULL / "config.yaml").read_text()))
    typed = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    assert len(typed) == 97
    assert settings.items() <= flat(yaml.safe_load(compose(None, typed).to_yaml())).items()


def test_what_is_learned_keeps_its_defaults():
    learned = json.loads((PROJECT / FULL / "run.json").read_text())["learned"]
    given = ["model.name", "data.path", "data.eval_fraction", "train.batch_size", "train.steps", "optim.lr"]
    now = compose(None, [f"{key}={learned[key]}" for key in given]).learned()
    assert {key: now[key] for key in learned} == learned


@pytest.mark.parametrize("key", CHOICES)
def test_every_released_choice_is_taken(key):
    for choice in CHOICES[key].split():
        assert compose(None, [f"{key}={choice}", *["offload.path=/swap"] * (choice == "nvme")])


@pytest.mark.parametrize(
    ("recipe", "settings", "name"),
    [
        (None, ["data.path=/d/a.jsonl"], "default-059a8c89"),
        ("zero3", ["data.path=/d/a.jsonl", "optim.lr=1e-5", "strategy=zero2"], "zero3-9c31bfa5"),
        ("lora_24gb", ["data.path=[/d/a.jsonl, {path: /d/b.csv, weight: 2}]", "train.epochs=2"], "lora_24gb-f34024e0"),
        (
            None,
            [
                *["model=org/name", "data.path=org/set", "data.split=train", "method=qlora"],
                *["method.targets=q_proj,v_proj", "data.columns.prompt=q", "data.columns.response=a"],
            ],
            "default-2d79e2c1",
        ),
    ],
)
def test_a_runs_default_folder(recipe, settings, name):
    assert compose(recipe, settings).run.dir == str(Path.cwd() / "runs" / name)


@pytest.mark.parametrize(
    ("settings", "name", "trials"),
    [
        ("optim.lr=1e-5,3e-5", "default-sweep-c7c37cc7", ["lr-1e-5-7b3bfa", "lr-3e-5-5c3466"]),
        (
            "train.seed=range(0,100) optim.lr=tag(log,interval(1e-5,1e-3)) sweep.trials=2",
            "default-sweep-dcda499c",
            ["lr-0.0009983_seed-33-50229b", "lr-0.000159_seed-33-8bd5cb"],
        ),
    ],
)
def test_a_sweeps_default_folders(settings, name, trials):
    sweep = compose_sweep(None, ["data.path=/d/a.jsonl", *settings.split()])
    assert (sweep.dir, [trial.name for trial in sweep.trials]) == (Path.cwd() / "runs" / name, trials)


def test_exit_codes(released):
    shardwise("recipes", expect=0)
    shardwise("train", "strategy=zero4", expect=2)
    shardwise("status", "nowhere", expect=2)
    shardwise("train", "--no-such-flag", expect=2)
    (released / "ids.jsonl").write_text('{"input_ids": [5, 6, 7]}\n')
    (released / "base/tokenizer.json").unlink()  # without one, the command starts in a second
    train = ["train", "sums.yaml", "data.path=ids.jsonl", "eval.every_steps=null"]
    shardwise(*train, "cluster.setup=exit 9", expect=1)
    with started([SHARDWISE, *train, "cluster.setup=touch ready; sleep 60", "run.dir=run"]) as command:
        for sign in ("ready", "run/stop"):  # the second Ctrl-C quits at once
            wait_until((released / sign).exists)
            command.send_signal(signal.SIGINT)
        assert command.wait(60) == 128 + signal.SIGINT
