"""A plain SFTTrainer script, for `first_step.py`: `python trl_plain.py MODEL TOKENS.jsonl BATCH OUTPUT`.

Its rows are tokens already, and its settings are the fastest of `against_trl.py`. It prints each step's result.
"""

import json
import sys
import time

# Where these are installed, the trainer imports them for nothing, and a user of TRL alone would not have them.
sys.modules |= dict.fromkeys(("deepspeed", "bitsandbytes", "mlflow", "wandb"))

from datasets import load_dataset  # noqa: E402
from transformers import TrainerCallback  # noqa: E402
from trl import SFTConfig, SFTTrainer  # noqa: E402


class Clock(TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        self.started = time.perf_counter()

    def on_log(self, *args, logs, **kwargs):
        print("step", json.dumps({"loss": logs["loss"], "seconds": time.perf_counter() - self.started}), flush=True)


model, tokens, batch, output = sys.argv[1:]
settings = SFTConfig(
    output,
    model_init_kwargs={"dtype": "float32"},
    per_device_train_batch_size=1,
    gradient_accumulation_steps=int(batch),
    gradient_checkpointing=False,
    train_sampling_strategy="sequential",
    bf16=False,
    use_cpu=True,
    logging_steps=1,
    report_to=[],
    disable_tqdm=True,
    dataset_kwargs={"skip_prepare_dataset": True},
)
rows = load_dataset("json", data_files=tokens, split="train")
SFTTrainer(model, settings, train_dataset=rows, callbacks=[Clock()]).train()
