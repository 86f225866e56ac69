"""The answers to `eval.prompts`."""

import json

from accelerate import DeepSpeedPlugin
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from shardwise.config import compose
from shardwise.run.folder import RunFolder
from shardwise.worker.results import write_samples
from tests.processes import REPOSITORY


def test_prompts_are_answered_after_zero3(tmp_path, caplog):
    base, folder = REPOSITORY / "tests/release/format-1/base", RunFolder(tmp_path)
    folder.skeleton.symlink_to(base)
    folder.model.symlink_to(base)
    plugin = DeepSpeedPlugin(hf_ds_config={"zero_optimization": {"stage": 3}})
    plugin.set_deepspeed_weakref()  # as an Accelerator does, for the rest of the process
    assert is_deepspeed_zero3_enabled()

    write_samples(compose(None, ["method=full", "eval.prompts=[hello]"]), folder, base)
    assert "not answered" not in caplog.text
    (sample,) = json.loads(folder.samples_file.read_text())
    assert sample["before"] == sample["after"] != ""
