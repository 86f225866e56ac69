"""No key is dropped in silence, and no text of the other file becomes a setting or an interpolation."""

import copy
import random
import re

import pytest

from shardwise.config.text import parse_yaml
from shardwise.errors import UserError
from shardwise.importers import accelerate, axolotl, deepspeed, llama_factory, trainer, trl
from shardwise.importers.render import recipe_text, summary
from shardwise.importers.translate import translate
from tests.importers.samples import AXOLOTL, SAMPLES, TRL, save

TABLES = {
    "axolotl": [axolotl._KEYS, trainer._KEYS],
    "factory": [llama_factory._KEYS, trainer._KEYS],
    "trl": [trl._KEYS, trainer._KEYS],
    "accelerate": [accelerate._KEYS, accelerate.LAUNCH],
    "deepspeed": [deepspeed._KEYS],
}
# Elsewhere a section's rule may cover whatever is in it, as that of `model_config` does.
UNKNOWN = re.compile(r"((datasets\.0|fsdp_config|deepspeed_config|zero_optimization|aio)\.)?novel")
STEPS = 20
VALUES = [None, True, False, 0, 1, 1, 2, 0.5, "auto", "cpu", "two words", [], {}, ["a", "b"]]


def leaves(tree, prefix=""):
    for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if value and (isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict))):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def mappings(tree):
    if isinstance(tree, dict):
        yield tree
    for inner in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from mappings(inner)


def changed(tree, tool, draw):
    """With one known key set to anything, and one unknown key at any depth."""
    tree = copy.deepcopy(tree)
    value = draw.choice([*VALUES, {"inner": 1}, [{"inner": None}]])
    draw.choice(list(mappings(tree)))[f"novel{draw.randrange(4)}"] = copy.deepcopy(value)
    known = [name for table in TABLES[tool] for names in table for name in names.split() if "*" not in name]
    *sections, name = draw.choice(known).split(".")
    section = tree
    for each in sections:
        if not isinstance(section.get(each), dict):
            section[each] = {}
        section = section[each]
    section[name] = copy.deepcopy(draw.choice(VALUES))
    return tree


def named(text):
    return set(re.findall(r"[\w.]*\w", text))


@pytest.mark.parametrize("tool", SAMPLES)
def test_every_key_is_accounted_for(folder, tool):
    """A random walk from the tool's sample, which steps back from a config that is refused."""
    draw, last, imports = random.Random(tool), SAMPLES[tool], 0
    for _ in range(STEPS):
        tree = changed(last, tool, draw)
        try:
            draft = translate(save(folder, tree))
        except UserError as error:
            assert "theirs.yaml" in str(error) and named(str(error)) & set(leaves(tree)), tree
            continue
        last, imports = tree, imports + 1
        head, _, needless = recipe_text(draft).partition("# Needless here:")
        unsupported = re.search(r"# Unsupported:\n((#.*\n)*)", head)[1]
        origins = " ".join(line.partition("# ")[2] for line in head.partition(unsupported)[2].splitlines())
        places = {"translated": named(origins), "needless": named(needless), "unsupported": named(unsupported)}
        fates = {key.name: key.fate for key in draft.keys}
        for name in leaves(tree):
            assert name in places[fates[name]], tree
            assert not UNKNOWN.match(name) or fates[name] == "unsupported", tree
    assert imports > STEPS / 3


def test_text_stays_in_its_comment(folder):
    breaks = [f"x{end}optim.eps: 1" for end in ("\n", "\r", "\x85", "\u2028", "\x1b[2J")]
    plain = parse_yaml(recipe_text(translate(save(folder, TRL))))
    draft = translate(save(folder, TRL | dict.fromkeys(breaks, 1) | {"optim": breaks[0]}, "a\noptim.eps: 1.yaml"))
    assert parse_yaml(recipe_text(draft)) == plain
    assert all(line.isprintable() for line in summary(draft))


@pytest.mark.parametrize("text", ["null", "a: b # c", "two\nlines", 'it\'s "so"', "0123", "é 你好 " * 40, "${HOME}"])
def test_free_text_is_kept(imported, text):
    assert imported(AXOLOTL | {"default_system_message": text})["data.system"] == text.strip()


def test_an_interpolation_is_escaped(folder):
    tree = AXOLOTL | {"output_dir": r"out/${oc.env:HOME}/\${x}", "tokens": ["${a}"]}
    recipe = parse_yaml(recipe_text(translate(save(folder, tree))))
    assert (recipe["run.dir"], recipe["model.new_tokens"]) == (r"out/\${oc.env:HOME}/\\\${x}", [r"\${a}"])


def test_no_secret_is_copied(imported):
    result = imported(TRL | {"hub_token": "s3cret", "some_api_key": "s3cret", "env": {"HF_TOKEN": "s3cret"}})
    assert "s3cret" not in result.text + "".join(summary(result.draft))
    assert result.fates["env.HF_TOKEN"] == "unsupported"
