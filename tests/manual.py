"""The manual as its reader follows it: the files that it says to save, and the commands that it says to type."""

import re
from typing import NamedTuple

from tests.processes import REPOSITORY
from tests.tiny import save_model

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.rglob("*.md"))]
# These build one project, and tests/test_tutorial.py runs them in this order.
FOLLOWED = [DOCS / "tutorial.md", *(DOCS / "guides" / f"{name}.md" for name in ("own-loss", "own-script", "serve"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<fenced>(?s:.*?))^```|^ {4}(?P<indented>\S.*)", re.MULTILINE)
_FILE_NAME = re.compile(r"# (\S+\.(?:py|yaml))\n")


class File(NamedTuple):
    """A fenced block whose first line is a comment with its name."""

    name: str
    text: str

    def save(self, folder):
        (path := folder / self.name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text)


class Command(NamedTuple):
    """An indented line, or one after `$` in a console block, with what the page says that it prints."""

    line: str
    output: str = ""


def steps(text):
    for block in _BLOCK.finditer(text.replace("\\\n", "")):
        if block["indented"]:
            yield Command(block["indented"].removeprefix("$ "))
        elif name := _FILE_NAME.match(block["fenced"]):
            yield File(name[1], block["fenced"])
        elif block["language"] == "console":
            for part in re.split(r"^\$ ", block["fenced"], flags=re.MULTILINE)[1:]:
                yield Command(*part.split("\n", 1))


def halves(page):
    """A page's text before its section on a cluster, and from there on."""
    here, *on_cluster = re.split(r"^## .*(?:cluster|SLURM)$", page.read_text(), maxsplit=1, flags=re.MULTILINE)
    return here, "".join(on_cluster)


def save_stand_in(folder, **shape):
    """A tiny model with the tokenizer of the manual's real one, which is returned."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(
        save_model(folder, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **shape)
    )
    return tokenizer
