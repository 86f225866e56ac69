"""A tiny chat model with its data, and run folders made without training."""

import json

import pytest

from shardwise.config import compose
from shardwise.run.folder import RunFolder
from shardwise.run.state import Launch, RunState
from tests.data.toys import make_tokenizer
from tests.tiny import save_model, save_rows, write_state

ANSWERS = {"What is the capital of France?": "Paris is the capital.", "Hello": "The answer is four."}


@pytest.fixture(scope="session")
def chat_recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("observe")
    tokenizer = make_tokenizer()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tokenizer.save_pretrained(save_model(folder / "model", vocab_size=len(tokenizer), **ids))
    save_rows(folder / "rows.jsonl", [{"prompt": prompt, "response": reply} for prompt, reply in ANSWERS.items()] * 2)
    settings = {
        "model": "./model",
        "data": {"path": "rows.jsonl", "eval_path": "rows.jsonl", "max_length": 128, "system": "Be brief."},
        "train": {"steps": 60, "batch_size": 4},
        "optim": {"lr": 0.01, "schedule": "constant"},
        "hardware": "cpu",
        "cluster.env": {"OMP_NUM_THREADS": "1"},
    }
    (folder / "tiny.yaml").write_text(json.dumps(settings))
    return folder / "tiny.yaml"


def step_line(step, **changes):
    line = {"step": step, "loss": 2 / step**0.1, "grad_norm": 1.0, "lr": 1e-4, "seconds": 1.0, "tokens_per_s": 900.0}
    line |= {"mfu": 0.4, "peak_memory_gib": 30.0, "data_seconds": 0.1, "wait_seconds": 0.2, "save_seconds": 0.25}
    return line | {"slowest_rank": 1} | changes


def launch(from_step=0, strategy="ddp", devices=2):
    layout = {"strategy": strategy, "cluster.nodes": 1, "cluster.devices": devices}
    return Launch(from_step=from_step, layout=layout, predicted={"memory_gib": {"peak_allocated": 31, "total": 35}})


def written_run(path, lines, launches=None, **state):
    folder = RunFolder(path)
    path.mkdir(parents=True)
    folder.config_file.write_text(compose(None, [f"run.dir={path}"]).to_yaml())
    write_state(
        folder, RunState(**{"state": "stopped", "total_steps": len(lines)} | state, launches=launches or [launch()])
    )
    folder.metrics_file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder
