"""The independent reference: plain transformers and peft on the CPU in fp32, eager attention, one example at a time.

Of Shardwise's model code it takes only the adapters' first values.
"""

from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from shardwise.config import Config
from shardwise.doctor.training.sample import Row
from shardwise.model.adapters import initial_adapter


class Trained(TypedDict):
    steps: list[dict[str, float]]  # `loss` and `grad_norm`
    eval_loss: float
    initial: dict[str, Tensor]
    weights: dict[str, Tensor]
    exp_avg: dict[str, Tensor]
    exp_avg_sq: dict[str, Tensor]


def summed_loss(model: Any, row: Row) -> Tensor:
    logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1].float()
    return torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum")


def label_count(rows: list[Row]) -> int:
    return sum(label != -100 for row in rows for label in row["labels"][1:])


@torch.no_grad()
def mean_loss(model: Any, rows: list[Row]) -> float:
    return sum(summed_loss(model, row).item() for row in rows) / label_count(rows)


def load(folder: Path, method: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    if method == "qlora":
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for linear in model.model.layers.modules():
            if isinstance(linear, torch.nn.Linear):
                linear.weight.data = dequantize_4bit(*quantize_4bit(linear.weight.data, quant_type="nf4"))
    return model


def train(config: Config, rows: list[Row], eval_rows: list[Row]) -> Trained:
    """One pass over the rows in their order, at a constant rate."""
    model = load(Path(config.model.name), config.method.name)
    if config.method.adapters:
        from peft import LoraConfig, get_peft_model

        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        targets += [] if model.config.model_type == "mixtral" else ["gate_proj", "up_proj", "down_proj"]
        rank = config.method.rank
        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets))
    trained = {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    for name, parameter in trained.items():
        if "lora_A" in name:
            parameter.data = initial_adapter(name, tuple(parameter.shape), config.train.seed)
    initial = {name: parameter.detach().clone() for name, parameter in trained.items()}
    groups = [{"params": [p], "weight_decay": config.optim.weight_decay * (p.ndim > 1)} for p in trained.values()]
    optimizer = torch.optim.AdamW(groups, config.optim.lr)

    steps = []
    for start in range(0, len(rows), config.train.batch_size):
        batch, loss = rows[start : start + config.train.batch_size], 0.0
        for row in batch:
            share = summed_loss(model, row) / label_count(batch)
            share.backward()
            loss += share.item()
        norm = torch.cat([p.grad.flatten() for p in trained.values()]).double().norm().item()
        torch.nn.utils.clip_grad_norm_(trained.values(), config.optim.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss, "grad_norm": norm})
    return Trained(
        steps=steps,
        eval_loss=mean_loss(model, eval_rows),
        initial=initial,
        weights={name: parameter.detach() for name, parameter in trained.items()},
        exp_avg={name: optimizer.state[parameter]["exp_avg"] for name, parameter in trained.items()},
        exp_avg_sq={name: optimizer.state[parameter]["exp_avg_sq"] for name, parameter in trained.items()},
    )
