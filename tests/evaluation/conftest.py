import json
import shutil

import pytest

from tests.data.toys import chat, make_tokenizer
from tests.processes import shardwise
from tests.tiny import save_model, save_rows

SEEN = {"What is the capital of France?": "Paris is the capital.", "Hello": "The answer is 4.", "Sum?": "=1+1"}
UNSEEN = [chat("<img src=Rome>", "<script>3</script>"), chat("Hello", "Hi", "And the capital of France, then?", "2")]

METRICS = """
def longer(answer, reference, row):
    return row.get("level", 0.5) * len(answer)

def picky(answer, reference, row):
    if answer != reference and "Rome" in str(row):
        raise ValueError("unheard of")
    return answer == reference
"""


@pytest.fixture(scope="session")
def quiz(tmp_path_factory):
    """A recipe whose model learns one held-out set by heart, and cannot know the other."""
    folder, tokenizer = tmp_path_factory.mktemp("quiz"), make_tokenizer()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tokenizer.save_pretrained(save_model(folder / "model", vocab_size=len(tokenizer), initializer_range=0.1, **ids))
    save_rows(folder / "seen.jsonl", [{"messages": chat(*pair), "level": 2} for pair in SEEN.items()])
    save_rows(folder / "unseen.jsonl", [{"messages": messages} for messages in UNSEEN])
    (folder / "metrics.py").write_text(METRICS)
    settings = {
        "model": "./model",
        "data": {"path": "seen.jsonl", "eval_path": ["seen.jsonl", "unseen.jsonl"], "system": "Be brief."},
        "train": {"steps": 40, "batch_size": 3},
        "optim": {"lr": 0.01, "schedule": "constant"},
        "hardware": "cpu",
    }
    (folder / "quiz.yaml").write_text(json.dumps(settings))
    return folder / "quiz.yaml"


@pytest.fixture(scope="session")
def scored(quiz):
    """A finished run with a metric, and what its command printed."""
    run = quiz.with_name("scored")
    return run, shardwise("train", quiz, "eval.metric=exact_match", "eval.every_steps=5", f"run.dir={run}")


@pytest.fixture
def unscored(scored, tmp_path):
    return shutil.copytree(scored[0], tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))
