"""TRL's half of the comparison of DPO: `python -m benchmarks.trl_dpo_side JOB.json`."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

from benchmarks.trl_side import Clock, padding_tokenizer


class OnTokens(DPOTrainer):
    reference_seconds = 0

    def _prepare_dataset(self, dataset, *_):
        return dataset

    def _precompute_ref_logps(self, *arguments):
        started = time.perf_counter()
        dataset = super()._precompute_ref_logps(*arguments)
        self.reference_seconds += time.perf_counter() - started
        return dataset


def main(path):
    job = json.loads(path.read_text())
    settings = DPOConfig(
        output_dir=str(path.parent / "trl"),
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["batch"] // job["micro_batch"],
        precompute_ref_log_probs=job["precompute"],
        gradient_checkpointing=False,
        max_steps=job["steps"],
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        max_length=None,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model, clock = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32), Clock(on_gpu=False)
    rows = Dataset.from_list(job["rows"])
    trainer = OnTokens(
        model, args=settings, train_dataset=rows, processing_class=padding_tokenizer(), callbacks=[clock]
    )
    trainer.train()
    result = {
        "seconds": clock.seconds,
        "reference_seconds": trainer.reference_seconds,
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    path.with_name("trl.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
