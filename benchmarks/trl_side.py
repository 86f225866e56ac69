"""TRL's half of a comparison: `python -m benchmarks.trl_side JOB.json`, alone or under torchrun."""

import json
import os
import resource
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast, TrainerCallback
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available, is_liger_kernel_available
from trl import SFTConfig, SFTTrainer

from shardwise.config.schema.learning import Method
from shardwise.model.adapters import initial_adapter

# ZeRO-2 with DeepSpeed's own AdamW for the CPU. The Trainer fills in each "auto".
OFFLOAD = {
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "bf16": {"enabled": "auto"},
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


class Clock(TrainerCallback):
    """Starts after the step's batches have been collated."""

    def __init__(self, on_gpu):
        self.seconds, self._on_gpu = [], on_gpu

    def on_step_begin(self, *args, **kwargs):
        self.started = self._now()

    def on_step_end(self, *args, **kwargs):
        self.seconds.append(self._now() - self.started)

    def _now(self):
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def with_defaults(job):
    """On a GPU, the fastest kernels that are installed."""
    on_gpu, attention = job.get("gpu", False), "sdpa"
    if on_gpu and is_flash_attn_3_available() and torch.cuda.get_device_capability()[0] == 9:
        attention = "flash_attention_3"
    elif on_gpu and is_flash_attn_2_available():
        attention = "flash_attention_2"
    liger = on_gpu and is_liger_kernel_available()
    job = {"gpu": on_gpu, "bf16": False, "offload": False, "attention": attention, "liger": liger} | job
    # SDPA would take a flattened batch with a dense mask, which rules out its fast kernels.
    return {"padding_free": "flash" in job["attention"]} | job


def load_model(job, method):
    dtype = torch.bfloat16 if job["bf16"] else torch.float32
    four_bit = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    model = AutoModelForCausalLM.from_pretrained(
        job["model"],
        dtype=dtype,
        attn_implementation=job["attention"],
        quantization_config=four_bit if method.name == "qlora" else None,
        device_map={"": 0 if job["gpu"] else "cpu"} if method.name == "qlora" else None,
    )
    if not method.adapters:
        return model
    lora = LoraConfig(r=method.rank, lora_alpha=method.lora_alpha, target_modules=method.targets, task_type="CAUSAL_LM")
    model = get_peft_model(model, lora)
    for name, parameter in model.named_parameters():
        if "lora_A" in name:  # the same start, so that the losses can be compared
            stock_name = name.removeprefix("base_model.model.").replace(".default", "")
            parameter.data.copy_(initial_adapter(stock_name, tuple(parameter.shape), seed=0))
    return model


def padding_tokenizer():
    """The rows are tokens already, so all that TRL needs is an id to pad with."""
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"<pad>": 0})), pad_token="<pad>")


def really_used(trainer):
    """Read from the trainer after its run, since it may overrule what it was asked for."""
    model, settings, optimizer = trainer.model, trainer.args, trainer.optimizer
    while hasattr(optimizer, "optimizer"):  # Accelerate and DeepSpeed each wrap it
        optimizer = optimizer.optimizer
    trained = next(parameter for parameter in model.parameters() if parameter.requires_grad)
    return {
        "liger": "Liger" in repr(model),
        "attention": model.config._attn_implementation,
        "padding_free": trainer.padding_free,
        "micro_batch": settings.per_device_train_batch_size,
        "checkpointing": model.is_gradient_checkpointing,
        "deepspeed": trainer.is_deepspeed_enabled,
        "optimizer": type(optimizer).__name__,
        "trained_in": str(trained.dtype).removeprefix("torch."),
    }


def main(path):
    job, ranks = with_defaults(json.loads(path.read_text())), int(os.environ.get("WORLD_SIZE", "1"))
    settings = SFTConfig(
        output_dir=str(path.parent / "trl"),
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["batch"] // job["micro_batch"] // ranks,
        gradient_checkpointing=job["checkpointing"],
        max_steps=job["steps"],
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        max_length=None,
        padding_free=job["padding_free"],
        pad_to_multiple_of=None,
        use_liger_kernel=job["liger"],
        router_aux_loss_coef=0.0,  # as in Shardwise, unless it is asked for
        bf16=job["bf16"],
        use_cpu=not job["gpu"],
        deepspeed=OFFLOAD if job["offload"] else None,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    model, clock = load_model(job, Method(**job["method"])), Clock(job["gpu"])
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=Dataset.from_list(job["rows"]),
        processing_class=padding_tokenizer(),
        callbacks=[clock],
    )
    # peft would widen each adapter's input to fp32, only for autocast to narrow it again.
    with disable_input_dtype_casting(model) if job["bf16"] else nullcontext():
        trainer.train()
    if trainer.is_world_process_zero():
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        result = {
            "seconds": clock.seconds,
            "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
            "peak": (torch.cuda.max_memory_allocated() if job["gpu"] else resident) / 2**30,
            "used": really_used(trainer),
        }
        path.with_name("trl.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
