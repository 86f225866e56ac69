"""Each objective written out again on plain transformers, one sequence at a time, with a second model for reference."""

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from tests.tiny import VOCAB

# Far from any built-in one: it uses the reference, the lengths and a column, and is not a function of a difference.
OWN = """
import torch

def curved(example):
    chosen, rejected = example.logprobs - example.reference_logprobs
    lengths = example.label_counts
    return torch.nn.functional.softplus(example.row["margin"] - chosen / lengths[0] ** 0.5 + rejected / 8)
"""


def pair_rows(count, seed=0):
    """Very uneven. Prompts repeat and overlap, and some sides begin alike."""
    random, rows = np.random.RandomState(seed), []

    def drawn(*lengths):
        return random.randint(3, VOCAB, random.choice(lengths)).tolist()

    for _ in range(count):
        prompt = [list(range(10, 17)), [10, 11, 12, 40, 41], [9]][random.randint(3)] + drawn(0, 2, 14)
        alike = drawn(0, 0, 2)
        sides = {f"{side}_ids": alike + drawn(1, 3, 8, 24) for side in ("chosen", "rejected")}
        rows.append({"prompt_ids": prompt, **sides, "w": random.choice([0.5, 1, 3]), "margin": random.rand()})
    return rows


def verdict_rows(count, seed=0):
    rows = []
    for number, pair in enumerate(pair_rows(count, seed)):
        prompt, reply = pair["prompt_ids"], pair["chosen_ids"]
        tokens = {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}
        rows.append(tokens | {"label": number % 3 > 0, "w": pair["w"]})
    return rows


def token_logprobs(model, tokens):
    tokens = torch.tensor(tokens)
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1].double()
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def logprob(model, prompt, reply):
    return token_logprobs(model, prompt + reply)[len(prompt) - 1 :].sum()


def sides(model, rows):
    """The chosen replies' log-probabilities, and the rejected ones'."""
    names = ("chosen_ids", "rejected_ids")
    return [torch.stack([logprob(model, row["prompt_ids"], row[name]) for row in rows]) for name in names]


def loss_of(objective, start, weighted=True, held_out=None):
    """A function of the model and a step's rows. `start` is the reference, and `held_out` those rows."""

    def loss(model, rows):
        w = torch.tensor([row["w"] if weighted else 1.0 for row in rows], dtype=torch.float64)
        if objective.name == "kto":
            return _kto(objective.beta, model, start, rows, w, shuffled=rows is held_out)
        beta, (c, r) = objective.beta, sides(model, rows)
        nc, nr = (torch.tensor([len(row[name]) for row in rows]).double() for name in ("chosen_ids", "rejected_ids"))
        likelihood = -(w @ c) / (w @ nc)
        if objective.name == "simpo":
            each = -logsigmoid(beta * (c / nc - r / nr) - objective.gamma)
        elif objective.name == "orpo":
            odds = [(mean.exp() / (1 - mean.exp())).log() for mean in (c / nc, r / nr)]
            whole = [token_logprobs(model, row["prompt_ids"] + row["chosen_ids"]) for row in rows]
            likelihood = -(w @ torch.stack([each.sum() for each in whole])) / (w.numpy() @ list(map(len, whole)))
            return likelihood - beta * (w @ logsigmoid(odds[0] - odds[1])) / w.sum()
        else:
            with torch.no_grad():
                c0, r0 = sides(start, rows)
            dc, dr, margins = c - c0, r - r0, torch.tensor([row["margin"] for row in rows], dtype=torch.float64)
            each = {
                "sigmoid": -logsigmoid(beta * (dc - dr)),
                "hinge": torch.relu(1 - beta * (dc - dr)),
                "ipo": (dc / nc - dr / nr - 0.5 / beta) ** 2,
                "apo_zero": 1 - torch.sigmoid(beta * dc) + torch.sigmoid(beta * dr),
                "sigmoid_norm": -logsigmoid(beta * (dc / nc - dr / nr)),
                "own": (1 + (margins - dc / nc.sqrt() + dr / 8).exp()).log(),
            }["own" if objective.file else objective.loss]
        return w @ each / w.sum() + objective.sft_weight * likelihood

    return loss


def _kto(beta, model, start, rows, w, shuffled):
    cuts = [row["labels"].count(-100) for row in rows]
    prompts, replies = zip(
        *((row["input_ids"][:at], row["input_ids"][at:]) for row, at in zip(rows, cuts, strict=True)), strict=True
    )
    order = np.random.RandomState([0, 0]).permutation(len(rows)) if shuffled else np.arange(len(rows))
    before = dict(zip(order, np.roll(order, 1), strict=True))

    def ratios(pairs):
        return torch.stack([logprob(model, *pair) - logprob(start, *pair).detach() for pair in pairs])

    mismatched = ratios([(prompt, replies[before[at]]) for at, prompt in enumerate(prompts)]).detach()
    gains = ratios(zip(prompts, replies, strict=True)) - (w @ mismatched / w.sum()).clamp(min=0)
    signs = torch.tensor([1 if row["label"] else -1 for row in rows])
    return w @ (1 - torch.sigmoid(beta * signs * gains)) / w.sum()
