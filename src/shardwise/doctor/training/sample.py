"""The tiny model's shape, its data and how it is trained. None of it needs a network or a tokenizer."""

from typing import Any

import numpy as np

from shardwise.config import Config

Row = dict[str, list[int]]  # `input_ids` and `labels`

STEPS, SAVE_AT = 4, 2
MOST_NVME_DEVICES = 64

_VOCAB = 251  # a prime, so that no number of ranks divides it
_HIDDEN = 128
_MOST_EXAMPLES = 65  # in a step; the reference takes them one at a time
_LEAST_SWAPPED = 2**18  # DeepSpeed keeps a rank's piece in memory unless it has 1 MiB
_LENGTHS = (3, 140, 9, 20, 45, 5, 31)  # one is longer than the window, and than a block of FlashAttention
_PROMPTS: tuple[list[int], ...] = (list(range(10, 29)), [10, 11, 12, 40, 41], [])


def settings(world_size: int) -> dict[str, Any]:
    """What all cases have in common. Every step clips, and has several micro-batches on each replica."""
    return {
        "train.batch_size": min(4 * world_size + 1, _MOST_EXAMPLES),
        "train.steps": STEPS,
        "train.shuffle": False,
        "method.rank": 8,
        "optim.lr": 1e-3,
        "optim.weight_decay": 0.1,
        "optim.max_grad_norm": 0.2,
        "optim.schedule": "constant",
        "optim.warmup_steps": 0,
        "compute.micro_tokens": 96,
    }


def architectures(world_size: int) -> dict[str, dict[str, Any]]:
    """Each model's config.json. `wide` is for NVMe offload."""
    tiny = {
        "model_type": "mistral",
        "vocab_size": _VOCAB,
        "hidden_size": _HIDDEN,
        "intermediate_size": 256,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "sliding_window": 100,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
    }
    wide = {"intermediate_size": world_size * _LEAST_SWAPPED // _HIDDEN, "num_hidden_layers": 1}
    return {"tiny": tiny, "wide": tiny | wide}


def training_rows(config: Config) -> list[Row]:
    """The last step has one example, which leaves all replicas but one without work."""
    return _rows((STEPS - 1) * config.train.batch_size + 1, seed=0)


def held_out_rows(config: Config) -> list[Row]:
    return _rows(config.train.batch_size, seed=1)


def _rows(count: int, seed: int) -> list[Row]:
    """Very uneven lengths. Most begin with one of two prompts, and some labels lie inside the prompt."""
    random, rows = np.random.RandomState(seed), []
    for index in range(count):
        tokens = _PROMPTS[index % len(_PROMPTS)] + random.randint(3, _VOCAB, _LENGTHS[index % len(_LENGTHS)]).tolist()
        unlabelled = random.randint(1, min(10, len(tokens)))
        rows.append({"input_ids": tokens, "labels": [-100] * unlabelled + tokens[unlabelled:]})
    return rows
