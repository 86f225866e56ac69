"""Tiny random models and token data, made on the spot."""

import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

VOCAB = 251  # a prime, so that no number of ranks divides it

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_model(folder, model_type="llama", dtype="float32", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start as constants, which would hide a wrong slice
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def token_rows(count, seed=0):
    """Very uneven lengths. Most rows begin with one of two prompts, and some labels lie inside the prompt."""
    random = np.random.RandomState(seed)
    prompts = [list(range(10, 17)), [10, 11, 12, 40, 41], []]
    rows = []
    for _ in range(count):
        tokens = prompts[random.randint(3)] + random.randint(3, VOCAB, random.choice([3, 5, 9, 20, 45])).tolist()
        unlabelled = random.randint(1, min(10, len(tokens)))
        rows.append({"input_ids": tokens, "labels": [-100] * unlabelled + tokens[unlabelled:]})
    return rows


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def config_of(folder, *settings):
    """For one process, in fp32 unless the settings say otherwise."""
    from shardwise.config import compose

    plain = "strategy=ddp cluster.devices=1 compute.precision=fp32 compute.micro_tokens=64"
    return compose(None, [*plain.split(), f"model.name={folder}", "compute.gradient_checkpointing=none", *settings])


def blueprint_of(folder, *settings, fast_paths=()):
    from shardwise.model.build import read_model

    return replace(read_model(config_of(folder, *settings), folder)[0], fast_paths=frozenset(fast_paths))


def stored_weights(folder):
    from shardwise.model.build import read_model

    return read_model(config_of(folder), folder)[1]


def weights_of(folder):
    from shardwise.model.weights import Weights

    return Weights(stored_weights(folder), seed=0)


def architecture_of(model_type="llama", **changes):
    from shardwise.stored.describe import architecture_from

    return architecture_from(SHAPE | {"model_type": model_type} | changes, "tiny")


def write_state(folder, state):
    (folder.path / "run.json").write_text(state.model_dump_json())


@contextmanager
def editing_state(folder):
    """Forges what a launch would have left in run.json."""
    yield (state := folder.state())
    write_state(folder, state)
