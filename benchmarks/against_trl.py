"""Shardwise and TRL's SFTTrainer, in turn, on the same tokens: SmolLM2-135M-Instruct, fp32, batch 8, on the CPU.

    python -m benchmarks.against_trl GSM8K.jsonl [--workloads plain prompt ...] [--pairs 3] [--tune]

Two steps are not timed: one of short examples, which makes Adam's state, and then the one with the most tokens, which
takes both tools near their peak memory. Touching memory for the first time is slow, and happens once in a run.
Shardwise runs with its default settings unless the workload names some, but without oneDNN.
`--tune` instead times the other tools' candidate settings; TRL_BEST is the fastest of them.
"""

import argparse
import itertools
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.common import AS_TRL, describe_machine, summary, train, trl_command, trl_job
from benchmarks.side_by_side import HEADING, WITHOUT_ONEDNN, compare, run_other
from shardwise.config import compose
from shardwise.data.prepare import prepare
from shardwise.stored import hub

BATCH, LR, PROMPT_TOKENS, UNTIMED = 8, 2e-5, 450, 2
TRL_BEST = {"micro_batch": 1, "checkpointing": False}
TRL_CANDIDATES = [{"micro_batch": size, "checkpointing": False} for size in (1, 2, 8)]

# Each workload's data, and Shardwise's settings. On two ranks TRL runs DDP, the only strategy it has on a CPU.
WORKLOADS = {
    "plain": ("plain", []),
    "lean": ("plain", ["compute.micro_tokens=256"]),
    "prompt": ("prompt", []),
    "lora": ("plain", ["method=lora"]),
    "chat": ("chat", []),
    "zero3": ("plain", ["strategy=zero3", "cluster.devices=2"]),
    "fsdp": ("plain", ["strategy=fsdp_full_shard", "cluster.devices=2"]),
}

# Other families' layers with random weights, under SmolLM2's tokenizer. Each is a workload on the plain data.
_SIZES = {"vocab_size": 49152, "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 12}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "tie_word_embeddings": True}
SHAPES = {
    "gemma3": _SIZES | {"model_type": "gemma3_text", "sliding_window": 128},
    "qwen3_5": _SIZES | {"model_type": "qwen3_5_text", "linear_num_key_heads": 4, "linear_num_value_heads": 8},
    "mixture": _SIZES
    | {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
}
WORKLOADS |= {name: ("plain", []) for name in SHAPES}


def random_model(shape, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(compose().model.name).save_pretrained(folder)
    return folder


def conversations(problems, kind, steps):
    def exchange(problem):
        return [{"role": "user", "content": problem["question"]}, {"role": "assistant", "content": problem["answer"]}]

    def token_count(batch):
        return sum(len(tokenizer.encode(message["content"])) for messages in batch for message in messages)

    stream = iter(problems)
    tokenizer = Tokenizer.from_file(str(hub.tokenizer_folder(compose().model) / "tokenizer.json"))
    system = [{"role": "system", "content": worked_examples(problems[-20:], tokenizer)}] if kind == "prompt" else []

    def conversation(number):
        turns = 1 + number % 3 if kind == "chat" else 1
        return system + [message for problem in itertools.islice(stream, turns) for message in exchange(problem)]

    short = [exchange({"question": f"What is {n} + 1?", "answer": str(n + 1)}) for n in range(BATCH)]
    batches = [[conversation(number) for number in range(BATCH)] for _ in range(steps + 1)]
    return list(itertools.chain(short, *sorted(batches, key=token_count, reverse=True)))


def worked_examples(problems, tokenizer):
    text = "Answer like these.\n\n" + "\n\n".join(f"{row['question']}\n{row['answer']}" for row in problems)
    return tokenizer.decode(tokenizer.encode(text).ids[:PROMPT_TOKENS])


class Workload:
    def __init__(self, name, problems, steps, folder):
        kind, own = WORKLOADS[name]
        self.folder, data = folder, folder / f"{kind}.jsonl"
        data.write_text("".join(json.dumps({"messages": m}) + "\n" for m in conversations(problems, kind, steps)))
        self.settings = [f"data.path={data}", f"train.batch_size={BATCH}", f"optim.lr={LR}", "hardware=cpu"]
        self.settings += [*AS_TRL, *own]
        if name in SHAPES:
            self.settings.append(f"model.name={random_model(SHAPES[name], folder / name)}")
        config = compose(None, self.settings)
        store = prepare(config).tokens.train
        rows = [
            {"input_ids": s.tokens.tolist(), "labels": s.labels.tolist()} for s in store.sequences(range(len(store)))
        ]
        self.tokens = sum(len(row["input_ids"]) for row in rows[UNTIMED * BATCH :])
        self.ranks = 2 if "cluster.devices=2" in own else 1
        self.job = trl_job(config, hub.weights_folder(config.model), rows, steps + UNTIMED)

    def shardwise(self, env=WITHOUT_ONEDNN):
        lines = train(self.folder / "run", *self.settings, env=env)
        shutil.rmtree(self.folder / "run")
        return summary(lines, UNTIMED)

    def trl(self, settings=TRL_BEST):
        return self._timed(trl_command(self.folder, self.job | settings, self.ranks), "trl.json")

    def llamafactory(self, python, settings=TRL_BEST):
        (job := self.folder / "job.json").write_text(json.dumps(self.job | settings))
        return self._timed([python, "-m", "benchmarks.llamafactory_side", job], "llamafactory.json")

    def _timed(self, command, name):
        result = run_other(command, self.folder / name, self.ranks)
        return result | {"speed": self.tokens / sum(result["seconds"][UNTIMED:])}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["plain", "prompt", "lora"])
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each run")
    parser.add_argument("--llamafactory", metavar="PYTHON", help="also time it, in this interpreter's environment")
    parser.add_argument("--onednn", action="store_true", help="also time Shardwise with its tuning for AMD CPUs")
    parser.add_argument("--tune", action="store_true")
    arguments = parser.parse_args()
    problems = [json.loads(line) for line in arguments.gsm8k.read_text().splitlines()[:1000]]
    print(describe_machine(), "" if arguments.tune else HEADING.format("Tokens/s"), sep="\n")
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            workload = Workload(name, problems, arguments.steps, Path(folder))
            others = {"TRL": workload.trl}
            if arguments.llamafactory:
                others["LLaMA-Factory"] = partial(workload.llamafactory, arguments.llamafactory)
            if arguments.tune:
                for (tool, run), settings in itertools.product(others.items(), TRL_CANDIDATES):
                    result = run(settings)
                    print(name, tool, settings, f"{result['speed']:.0f} tokens/s, {result['peak']:.1f} GiB", flush=True)
            else:
                tuned = {"Shardwise with oneDNN": partial(workload.shardwise, {})} if arguments.onednn else {}
                compare(name, {"Shardwise": workload.shardwise, **others, **tuned}, arguments.pairs)


if __name__ == "__main__":
    main()
