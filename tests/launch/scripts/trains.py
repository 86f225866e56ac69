"""An ordinary Accelerate loop, and then an ordinary `Trainer`. Each rank notes what each of them really got."""

import json
import os
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

ROWS = [{"input_ids": torch.arange(n, n + 8), "labels": torch.arange(n, n + 8)} for n in range(16)]


def note(name, accelerator, model, rows_seen):
    found = {
        "engine": type(model).__name__,
        "processes": accelerator.num_processes,
        "world": torch.distributed.get_world_size(),
        "rows_seen": rows_seen,
        "is_partitioned": all(parameter.numel() == 0 for parameter in model.parameters()),
    }
    if hasattr(model, "zero_optimization_stage"):
        found |= {
            "stage": model.zero_optimization_stage(),
            "batch": model.train_batch_size(),
            "clipping": model.gradient_clipping(),
            "bucket": model.zero_reduce_bucket_size(),
            "offloads": model.zero_offload_optimizer() is not None,
        }
    Path(f"{name}-{os.environ['RANK']}.json").write_text(json.dumps(found))


def loop():
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model = torch.nn.Sequential(torch.nn.Embedding(32, 8), torch.nn.Linear(8, 32))
    optimizer, loader = torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(ROWS, batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    seen = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.cross_entropy(model(batch["input_ids"]).mT, batch["labels"]))
            optimizer.step()
            optimizer.zero_grad()
        seen += batch["input_ids"][:, 0].tolist()
    note("loop", accelerator, model, seen)


def trainer(use_cpu=True):
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    arguments = TrainingArguments("out", max_steps=2, max_grad_norm=0.5, save_strategy="no", use_cpu=use_cpu, **batch)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, seen = LlamaForCausalLM(LlamaConfig(vocab_size=32, **shape)), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0][:, 0].tolist()))
    trainer = Trainer(model, arguments, train_dataset=ROWS)
    trainer.train()
    trainer.save_model()
    note("trainer", trainer.accelerator, trainer.model_wrapped, seen)


if __name__ == "__main__":
    loop()
    trainer()
