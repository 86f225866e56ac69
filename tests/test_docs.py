"""The manual's commands work, its links lead somewhere, and its generated pages are current."""

import re
import shlex
import shutil
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path

import pytest
from typer.testing import CliRunner

from docs.generate import PAGES
from shardwise.cli import app
from shardwise.commands.evaluate import Queued
from shardwise.config import compose
from tests import manual
from tests.processes import REPOSITORY, shardwise
from tests.tiny import save_rows

NOT_FOLLOWED = [page.read_text() for page in manual.PAGES if page not in manual.FOLLOWED]
NOT_FOLLOWED += [manual.halves(guide)[1] for guide in manual.FOLLOWED[1:]]
COMMAND = re.compile(r"^(?: {4})?(?:\$ )?shardwise ([a-z].*)$", re.MULTILINE)
COMMANDS = sorted(
    {line for text in NOT_FOLLOWED for line in COMMAND.findall(text.replace("\\\n", "")) if "[RECIPE]" not in line}
)


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_current(name):
    assert (REPOSITORY / "docs" / name).read_text() == PAGES[name](), "run `python -m docs.generate`"


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(\S+?)\)", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", ["tutorial_sft", "tutorial_dpo"])
def test_the_tutorial_shows_its_recipes_as_they_are(name):
    settings = re.sub(r"^#.*\n", "", (REPOSITORY / "recipes" / f"{name}.yaml").read_text(), flags=re.MULTILINE)
    assert f"```yaml\n{settings}```" in (manual.DOCS / "tutorial.md").read_text()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The files that the examples name, with a tiny model that has the real one's tokenizer, and a finished run."""
    folder = tmp_path_factory.mktemp("docs")
    shape = {"num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 4}  # for the degrees shown
    tokenizer = manual.save_stand_in(folder / "tiny", **shape)
    (folder / "my-model").symlink_to("tiny")
    rows = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(64)]
    save_rows(folder / "chats.jsonl", rows)
    (folder / "questions.csv").write_text(
        "question,answer\n" + "".join(f"{q},{a}\n" for q, a in map(dict.values, rows))
    )
    (folder / "my.yaml").write_text("model: ./tiny\ndata: {path: chats.jsonl}\n")
    switches = "{% if enable_thinking %}Effort: {{ reasoning_effort }}{% endif %}"
    (folder / "thinking.jinja").write_text(switches + tokenizer.chat_template)
    (folder / "mine.yaml").write_text("model.chat_template: thinking.jinja\n")
    (folder / "axolotl.yaml").write_text("base_model: ./tiny\ndatasets: [{path: chats.jsonl}]\n")
    for sheet in ("site.yaml", "measured.yaml"):
        (folder / sheet).write_text("memory_gib: 79\npeak_tflops: 989\ndevices_per_node: 4\n")
    save_rows(folder / "test.jsonl", rows[:4])
    scores = {"rejected": "No", "score_chosen": 9, "score_rejected": 2}
    save_rows(folder / "pairs.jsonl", [{"prompt": q, "chosen": a} | scores for q, a in map(dict.values, rows)])
    for step in (step for page in manual.PAGES for step in manual.steps(page.read_text())):
        if isinstance(step, manual.File):
            step.save(folder)
    settings = ["method=lora", "train.steps=2", "data.eval_fraction=0.1", "hardware=cpu", "run.dir=finished"]
    shardwise("train", "my.yaml", *settings, cwd=folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_in_the_docs(project, monkeypatch, line):
    """What would train is dry-run with the tiny model. `doctor` and `evaluate` stop short of their launch."""
    monkeypatch.chdir(project)
    shutil.rmtree("runs", ignore_errors=True)
    command, *words = ["my.yaml" if word == "RECIPE" else word for word in shlex.split(line, comments=True)]
    starts = [word.removeprefix("model=") for word in words if word.startswith("model=runs/")]
    others = [after for before, after in pairwise(words) if before == "--after"] + ["runs/mine"] * (command == "list")
    if words and words[0].startswith("runs/"):
        others.append(words[0])
    for run in {*starts, *others}:
        shutil.copytree("finished", run)
    if command in ("train", "submit", "sweep"):
        compose(None, [word for word in words if word.startswith("model=") and "," not in word])
        rows = "pairs" if "pairs.jsonl" in line or "demo_dpo" in words else "chats"
        words += [*["model=./tiny"] * (not starts), f"data.path={rows}.jsonl", "--dry-run"]
    if command == "launch":
        Path(words[0]).touch()
        words.insert(0, "--dry-run")
    if command == "evaluate":
        monkeypatch.setattr("shardwise.commands.evaluate.held_once", lambda program: nullcontext("1"))
        monkeypatch.setattr("shardwise.commands.evaluate.slurm_name", lambda config, job_id: None)
        monkeypatch.setattr("shardwise.commands.evaluate._run_here", lambda program: Queued("1", program.folder))
    if command == "doctor":
        monkeypatch.setattr("shardwise.doctor.doctor", lambda config, **options: (finding for finding in ()))
    result = CliRunner().invoke(app, [command, *words], input="Hello\n", catch_exceptions=False)
    assert result.exit_code == 0, result.output
