"""The answers to `eval.prompts`, on the path that a GPU takes."""

import json
from types import SimpleNamespace

import torch
from accelerate import DeepSpeedPlugin
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from shardwise.config import compose
from shardwise.model import generate
from shardwise.run.folder import RunFolder
from shardwise.worker.results import write_samples
from tests.processes import REPOSITORY


class TorchWithAGpu:
    """For `generate` alone, so that it asks transformers to place the model. That finds only the CPU."""

    cuda = SimpleNamespace(is_available=lambda: True)

    def __getattr__(self, name):
        return getattr(torch, name)


def test_prompts_are_answered_after_zero3(tmp_path, monkeypatch, caplog):
    base, folder = REPOSITORY / "tests/release/format-1/base", RunFolder(tmp_path)
    folder.skeleton.symlink_to(base)
    folder.model.symlink_to(base)
    monkeypatch.setattr(generate, "torch", TorchWithAGpu())
    plugin = DeepSpeedPlugin(hf_ds_config={"zero_optimization": {"stage": 3}})
    plugin.set_deepspeed_weakref()  # as an Accelerator does, for the rest of the process
    assert is_deepspeed_zero3_enabled()

    write_samples(compose(None, ["method=full", "eval.prompts=[hello]"]), folder, base)
    assert "not answered" not in caplog.text
    (sample,) = json.loads(folder.samples_file.read_text())
    assert sample["before"] == sample["after"] != ""
