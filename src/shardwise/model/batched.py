"""A stock model's greedy continuations and losses, for many sequences at once."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from shardwise.data.store import NO_LABEL, TokenSequence
from shardwise.model.compare import fault_of

_LOGIT_ROWS = 1024  # that are in fp32 at once
_PROBE_TOKENS = 8


@torch.no_grad()
def greedy(model: Any, prompts: Sequence[Sequence[int]], most: int, end_ids: Sequence[int]) -> list[list[int]]:
    """Each ends with an end token, unless it has reached `most` tokens."""
    new = _generate(model, prompts, most, end_ids).sequences[:, max(map(len, prompts)) :].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in end_ids), most)] for row in new]


@torch.no_grad()
def padding_fault(model: Any, prompt: Sequence[int]) -> str | None:
    """What goes wrong when a prompt is padded to the length of another, if anything does."""
    short = list(prompt[-_PROBE_TOKENS:])
    alone = _generate(model, [short], 2, (), output_logits=True)

    def padded() -> list[list[Tensor]]:
        output = _generate(model, [short, short * 3], 2, (), output_logits=True)
        took_the_same = output.sequences[0, -2] == alone.sequences[0, -2]  # rounding may decide a tie otherwise
        return [[output.logits[0][:1], output.logits[1][:1] if took_the_same else alone.logits[1]]]

    return fault_of(padded, lambda: [alone.logits], model.dtype)


@torch.no_grad()
def summed_losses(model: Any, sequences: Sequence[TokenSequence]) -> list[float]:
    """The cross-entropy of each one's labels. Padding comes after the tokens, where they cannot see it."""
    tokens = _padded([each.tokens.tolist() for each in sequences], 0, "right", model.device)
    labels = _padded([[*each.labels[1:].tolist(), NO_LABEL] for each in sequences], NO_LABEL, "right", model.device)
    first = int((labels != NO_LABEL).any(0).int().argmax())
    can_skip = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": tokens.shape[1] - first} if can_skip else {}
    logits = model(input_ids=tokens, use_cache=False, **options).logits[:, first - tokens.shape[1] :]
    return [
        sum(
            cross_entropy(part.float(), wanted, ignore_index=NO_LABEL, reduction="sum").item()
            for part, wanted in zip(row.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True)
        )
        for row, targets in zip(logits, labels[:, first:], strict=True)
    ]


def _generate(model: Any, prompts: Sequence[Sequence[int]], most: int, end_ids: Sequence[int], **more: Any) -> Any:
    settings = GenerationConfig(
        do_sample=False,
        max_new_tokens=most,
        max_length=None,
        use_cache=True,
        eos_token_id=list(end_ids) or None,
        pad_token_id=0,
        return_dict_in_generate=True,
        **more,
    )
    return model.generate(
        input_ids=_padded(prompts, 0, "left", model.device),
        attention_mask=_padded([[1] * len(prompt) for prompt in prompts], 0, "left", model.device),
        generation_config=settings,
        synced_gpus=False,  # beside ZeRO-3 it would wait for the other ranks at every token
    )


def _padded(rows: Sequence[Sequence[int]], value: int, side: str, device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, value, side).to(device)
