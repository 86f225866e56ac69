"""What plain transformers makes of a model on the quiz, one row at a time."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.data.toys import chat
from tests.evaluation.conftest import SEEN, UNSEEN

ROWS = [*(chat(*pair) for pair in SEEN.items()), *UNSEEN]


def read_lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def plain_answers(folder, prompts, most):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    answers = []
    for prompt in prompts:
        tokens = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])
        new = model.generate(tokens, do_sample=False, max_new_tokens=most, eos_token_id=[end, tokenizer.eos_token_id])
        answers.append(tokenizer.decode(new[0, tokens.shape[1] :], skip_special_tokens=True).strip())
    return answers


def assert_plain_answers(predictions, most, **models):
    """`models` has a folder for each column of answers."""
    rows = read_lines(predictions)
    for column, folder in models.items():
        assert [row[column] for row in rows] == plain_answers(folder, [row["prompt"] for row in rows], most)


def same(loss):
    return pytest.approx(loss, abs=1e-5)
