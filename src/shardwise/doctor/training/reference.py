"""The independent reference: plain transformers and peft on the CPU in fp32, eager attention, one example at a time.

Of Shardwise's model code it takes only the choice of class, and the adapters' targets and first values.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from shardwise.config import Config
from shardwise.doctor.training.sample import Row
from shardwise.model.adapters import initial_adapter, lora_config, peft_names
from shardwise.model.stock import empty_model, stock_class
from shardwise.stored.describe import folder_architecture


class Trained(TypedDict):
    steps: list[dict[str, float]]  # `loss` and `grad_norm`
    eval_loss: float
    initial: dict[str, Tensor]
    weights: dict[str, Tensor]
    exp_avg: dict[str, Tensor]
    exp_avg_sq: dict[str, Tensor]


def summed_loss(model: Any, row: Row) -> Tensor:
    logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1].float()
    return torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum")


def label_count(rows: list[Row]) -> int:
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def load(folder: Path, method: str) -> Any:
    eager = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    model = stock_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **eager)
    if method == "qlora":
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        layers = (each for each in model.get_decoder().children() if isinstance(each, torch.nn.ModuleList))
        for linear in next(layers).modules():
            if isinstance(linear, torch.nn.Linear | Conv1D):
                row = linear.weight.data.reshape(1, -1)  # the AVX-512 kernel is wrong where a block spans two rows
                linear.weight.data = dequantize_4bit(*quantize_4bit(row, quant_type="nf4")).view_as(linear.weight)
    return model


def supervised(model: Any, rows: list[Any]) -> Tensor:
    return torch.stack([summed_loss(model, row) for row in rows]).double().sum() / label_count(rows)


def train(
    config: Config, rows: list[Any], eval_rows: list[Any], loss_of: Callable[..., Tensor] = supervised
) -> Trained:
    """One pass over the rows in their order, at a constant rate. `loss_of` gets the model and a step's rows."""
    model = load(Path(config.model.name), config.method.name)
    architecture = folder_architecture(Path(config.model.name), config.model)
    trained = {architecture.ties.get(name, name): parameter for name, parameter in model.named_parameters()}
    if config.method.adapters:
        from peft import get_peft_model

        tables = {name: trained[name] for name in architecture.trained_tables(config.method)}
        settings = lora_config(config, architecture, model)
        settings.modules_to_save, settings.ensure_weight_tying = None, False
        model = get_peft_model(model, settings)
        names = {theirs: ours for ours, theirs in peft_names(architecture, config.method).items()}
        trained = {names[name.replace(".default", "")]: p for name, p in model.named_parameters() if p.requires_grad}
        trained |= {name: table.requires_grad_() for name, table in tables.items()}
    else:  # text does not reach a tower for images, and `from_pretrained` thaws what the class has frozen
        for name, parameter in empty_model(model.config).named_parameters():
            model.get_parameter(name).requires_grad_(parameter.requires_grad)
        loss_of(model, rows[: config.train.batch_size]).backward()
        trained = {name: parameter for name, parameter in trained.items() if parameter.grad is not None}
        model.zero_grad()
    for name, parameter in trained.items():
        if "lora_A" in name:
            parameter.data = initial_adapter(name, tuple(parameter.shape), config.train.seed)
    initial = {name: parameter.detach().clone() for name, parameter in trained.items()}
    groups = [{"params": [p], "weight_decay": config.optim.weight_decay * (p.ndim > 1)} for p in trained.values()]
    optimizer = torch.optim.AdamW(
        groups, config.optim.lr, (config.optim.betas[0], config.optim.betas[1]), config.optim.eps
    )

    steps = []
    model.train()
    for start in range(0, len(rows), config.train.batch_size):
        (loss := loss_of(model, rows[start : start + config.train.batch_size])).backward()
        for parameter in trained.values():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        norm = torch.cat([p.grad.flatten() for p in trained.values()]).double().norm().item()
        torch.nn.utils.clip_grad_norm_(trained.values(), config.optim.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss.item(), "grad_norm": norm})
    return Trained(
        steps=steps,
        eval_loss=loss_of(model.eval(), eval_rows).item(),
        initial=initial,
        weights={name: parameter.detach() for name, parameter in trained.items()},
        exp_avg={name: optimizer.state[parameter]["exp_avg"] for name, parameter in trained.items()},
        exp_avg_sq={name: optimizer.state[parameter]["exp_avg_sq"] for name, parameter in trained.items()},
    )
