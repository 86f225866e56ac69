"""`shardwise evaluate` beside transformers' `generate`, one prompt at a time: SmolLM2-135M-Instruct in fp32.

    python -m benchmarks.generation GSM8K.jsonl [--prompts 200] [--max-new-tokens 256]

The command is timed whole: starting, tokenising, loading and the losses too. The loop is timed without loading.
The exit status is 1 if an answer differs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import SHARDWISE, describe_machine
from shardwise.config import compose
from tests.tiny import save_rows

TARGET = 3


def by_the_command(rows, most):
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"data.eval_path={save_rows(Path(folder, 'rows.jsonl'), rows)}", f"run.dir={folder}/scores"]
        settings += ["eval.metric=number", f"eval.max_new_tokens={most}", "compute.precision=fp32", "hardware=cpu"]
        command = [*SHARDWISE, "evaluate", compose().model.name, *settings, "--json"]
        begun = time.monotonic()
        scores = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=7200).stdout)
        seconds = time.monotonic() - begun
        return [json.loads(line)["answer"] for line in Path(scores["predictions"]).read_bytes().splitlines()], seconds


def by_the_loop(rows, most):
    name = compose().model.name
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    answers, tokens, begun = [], 0, time.monotonic()
    for row in rows:
        messages = [{"role": "user", "content": row["question"]}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**inputs, do_sample=False, max_new_tokens=most)[0, inputs["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(new, skip_special_tokens=True).strip())
        tokens += len(new)
    return answers, time.monotonic() - begun, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    arguments = parser.parse_args()
    rows = list(map(json.loads, arguments.data.read_bytes().splitlines()[: arguments.prompts]))
    print(describe_machine(), flush=True)
    ours, our_seconds = by_the_command(rows, arguments.max_new_tokens)
    print(f"shardwise evaluate: {our_seconds:.0f} s", flush=True)
    plain, seconds, tokens = by_the_loop(rows, arguments.max_new_tokens)
    same = sum(one == other for one, other in zip(ours, plain, strict=True))
    print(f"The loop: {seconds:.0f} s for {tokens:,} new tokens")
    print(
        f"{seconds / our_seconds:.1f} times as fast; the target is {TARGET}. {same} of {len(rows)} answers are equal."
    )
    sys.exit(same != len(rows))


if __name__ == "__main__":
    main()
