"""LLaMA-Factory's half of a comparison: `PYTHON -m benchmarks.llamafactory_side JOB.json`, on one CPU process.

It takes the job of `trl_side.py`, and leaves a result of the same form. It pins older libraries than Shardwise needs,
so PYTHON is that of an environment of its own, and nothing here imports Shardwise.

Unlike TRL, it pads each micro-batch to a multiple of 8 tokens, and has no setting against that.
"""

import json
import resource
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch
from datasets import Dataset, DatasetDict
from llamafactory.train.tuner import run_exp
from transformers import TrainerCallback


class Observer(TrainerCallback):
    """The clock starts after the step's batches have been collated."""

    def __init__(self, result):
        self._result, self._seconds = result, []

    def on_init_end(self, *args, model, **kwargs):
        model.float()  # a frozen base would stay in the dtype of its files
        for name, parameter in model.named_parameters():
            if "lora_A" in name:  # as Shardwise draws it, so that the losses can be compared
                stock_name = name.removeprefix("base_model.model.").replace(".default", "")
                generator = torch.Generator().manual_seed(zlib.crc32(f"0/{stock_name}".encode()))
                bound = parameter.shape[1] ** -0.5
                parameter.data.uniform_(-bound, bound, generator=generator)

    def on_step_begin(self, *args, **kwargs):
        self._started = time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        self._seconds.append(time.perf_counter() - self._started)

    def on_train_end(self, settings, state, control, model, optimizer, **kwargs):
        used = {
            "attention": model.config._attn_implementation,
            "micro_batch": settings.per_device_train_batch_size,
            "checkpointing": model.is_gradient_checkpointing,
            "fused_optimizer": optimizer.defaults["fused"],
            "dtypes": sorted({str(parameter.dtype) for parameter in model.parameters()}),
        }
        result = {
            "seconds": self._seconds,
            "losses": [entry["loss"] for entry in state.log_history if "loss" in entry],
            "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
            "used": used,
        }
        self._result.write_text(json.dumps(result))
        sys.exit()  # before it saves the model


def method_settings(method):
    if method["name"] == "full":
        return {"finetuning_type": "full"}
    return {
        "finetuning_type": method["name"],
        "lora_rank": method["rank"],
        "lora_alpha": method["alpha"] or 2 * method["rank"],
        "lora_target": ",".join(method["targets"]),
    }


def main(path, folder):
    job = json.loads(path.read_text())
    rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in job["rows"]]
    DatasetDict(train=Dataset.from_list(rows)).save_to_disk(f"{folder}/tokens")
    settings = {
        "model_name_or_path": job["model"],
        "stage": "sft",
        "do_train": True,
        "dataset": "unread",  # it asks for a name and a template, though the tokens are given
        "template": "empty",
        "tokenized_path": f"{folder}/tokens",
        "output_dir": f"{folder}/output",
        "per_device_train_batch_size": job["micro_batch"],
        "gradient_accumulation_steps": job["batch"] // job["micro_batch"],
        "disable_gradient_checkpointing": not job["checkpointing"],
        "disable_shuffling": True,
        "max_steps": job["steps"],
        "learning_rate": job["lr"],
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "flash_attn": "sdpa",
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    run_exp(settings | method_settings(job["method"]), [Observer(path.with_name("llamafactory.json"))])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), scratch)
