"""Input that is ambiguous, huge or not text is read rightly, or refused."""

import errno
import json
import logging
import math
import sys

import pytest

from shardwise import cli
from shardwise.cli.common import print_json, split_settings
from shardwise.config import compose
from shardwise.errors import UserError

LATIN_1 = b"caf\xe9".decode(errors="surrogateescape")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def written(tmp_path):
    def write(text, name="mine.yaml"):
        (tmp_path / name).write_text(text)
        return name

    return write


def aliases(levels, form):
    """Each level repeats the one before it ten times."""
    lines = ["a0: &a0 {x: 1}"]
    for level in range(1, levels + 1):
        lines.append(f"a{level}: &a{level} " + form([f"*a{level - 1}"] * 10))
    return "\n".join(lines)


def as_mapping(items):
    return "{" + ", ".join(f"k{index}: {item}" for index, item in enumerate(items)) + "}"


RECIPES = {
    "nested and dotted": ("optim: {lr: 1e-4}\noptim.lr: 5e-6", "optim.lr is set twice, to 1e-4 and to 5e-6"),
    "null and a value": ("train.steps: 3\ntrain: {steps: null}", "train.steps is set twice"),
    "in a sweep": ("sweep: {optim: {lr: [1, 2]}, optim.lr: [3, 4]}", "sweep.optim.lr is set twice"),
    "a group and its name": ("strategy: zero3\nstrategy.name: ddp", "strategy is set twice"),
    "two sheets": ("hardware: l4\nhardware.name: h200", "hardware is set twice"),
    "a swept group and its name": ("sweep: {strategy: [ddp, zero2], strategy.name: [zero3]}", "strategy is set twice"),
    "whole and part": ("data.path: a\ndata: {path: {path: b}}", "data.path is set twice"),
    "aliases of mappings": (aliases(5, as_mapping), "repeat more than 100,000 characters"),
    "aliases that are merged": (aliases(9, lambda items: f"{{<<: [{', '.join(items)}]}}"), "repeat more than"),
    "many unknown keys": (aliases(3, as_mapping), r"\A(.* is not a known key.*\n?){20}\Z"),
    "recursive": ("train: &a {seed: *a}", "inside its own anchor"),
    "deep": ("eval.prompts: " + "[" * 5000, "more than 20 levels"),
    "deep by aliases": ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(30)), "20 levels"),
    "deep by dots": (f"cluster.env{'.a' * 400}: 1", "20 levels"),
    "large": ("#" * 2**20 + "\n", "larger than 1 MiB"),
    "an object": ("train: !!python/object:os.system {}", "the tag !!python/object"),
    "a date": ("data.system: !!timestamp 2020-01-01", "the tag !!timestamp"),
    "a wrong number": ("train.steps: !!int many", "the tag !!int"),
    "a wrong switch": ("train.shuffle: !!bool perhaps", "the tag !!bool"),
    "a list as a mapping": ("train: !!map [a]", "line 1"),
    "NUL": ('run.dir: "a\\0b"', "NUL"),
    "a surrogate": ('data.system: "\\ud800"', "surrogate"),
    "no character": ('data.system: "\\UFFFFFFFF"', "out of range"),
    "a question": ("eval.prompts: [Why?, Hi]", "Put each item in quotes"),
}


@pytest.mark.parametrize(("text", "message"), RECIPES.values(), ids=RECIPES)
def test_a_recipe_is_refused(written, text, message):
    with pytest.raises(UserError, match=message):
        compose(written(text))


@pytest.mark.parametrize(("group", "key"), [("cluster", "nodes"), ("hardware", "memory_gib")])
def test_a_file_of_ones_own_sets_a_key_once(written, group, key):
    with pytest.raises(UserError, match=f"{group}.{key} is set twice"):
        compose(None, [f"{group}=" + written(f"{key}: 1\n{group}: {{{key}: 2}}")])


def test_what_has_one_meaning_is_read(written):
    text = """
    method: lora
    method.rank: 4
    optim: {lr: !!float 1e-4}
    train: {<<: {seed: 1, steps: &often 5}, seed: 2}
    train.steps: 5
    checkpoint: {every_steps: *often}
    hardware: l4
    hardware.name: ours
    """
    config = compose(written(text), ["method.rank=8", "method.rank=2"])
    assert (config.method.rank, config.optim.lr, config.train.seed, config.checkpoint.every_steps) == (2, 1e-4, 2, 5)
    assert (config.hardware.name, config.hardware.bf16) == ("ours", True)


@pytest.mark.parametrize(
    ("key", "text", "items"),
    [
        ("eval.prompts", "[Where is my card?,Hi there]", ["Where is my card?", "Hi there"]),
        ("eval.prompts", "[Note: this, What's #1]", ["Note: this", "What's #1"]),
        ("eval.prompts", "[Why?, 'Yes, sir', Is a[0,1] set]", ["Why?", "Yes, sir", "Is a[0,1] set"]),
        ("eval.prompts", '["a\\nb", "c, d"]', ["a\nb", "c, d"]),
        ("eval.prompts", "[INST] Hello, you [/INST]", ["[INST] Hello, you [/INST]"]),
        ("eval.prompts", "Hello, you", ["Hello, you"]),
        ("cluster.sbatch", "[--exclude=n[1,4],--exclusive]", ["--exclude=n[1,4]", "--exclusive"]),
        ("cluster.setup", "[export A=${B},module load c]", ["export A=${B}", "module load c"]),
        ("cluster.setup", "[ module load a, module load b ]", ["module load a", "module load b"]),
        ("cluster.setup", "[[ -f x ] && . x,true]", ["[ -f x ] && . x", "true"]),
        ("cluster.setup", "[ -f x ]", ["[ -f x ]"]),
        ("cluster.setup", '[[ "$A" == b ]]', ['[[ "$A" == b ]]']),
        ("cluster.setup", "[ $A ] && . x || [ $B ]", ["[ $A ] && . x || [ $B ]"]),
        (
            "data.path",
            "[a/b?,{path: c/d, weight: 2}]",
            [{"path": "a/b?", "weight": 1}, {"path": "c/d", "weight": 2}],
        ),
    ],
)
def test_a_list_is_read_as_typed(key, text, items):
    found = compose(None, [f"{key}={text}"]).settings()[key]
    if key == "data.path":
        found = [{"path": source["path"], "weight": source["weight"]} for source in found]
    assert found == items


OVERRIDES = {
    "unclosed": ("eval.prompts=[Why?,Hi", "brackets do not pair up"),
    "closed twice": ("eval.prompts=[Smile :],Hi]", "brackets do not pair up"),
    "two lists": ("eval.prompts=[a],[b]", "several lists"),
    "an open quote": ('eval.prompts=["Why?,Hi]', "quotes"),
    "a list in a list": ("eval.prompts=[[a,b]]", "must be text"),
    "deep": (f"eval.prompts={'[' * 5000}{']' * 5000}", "20 levels"),
    "recursive": ("data.path=[&a [*a]]", "its own anchor"),
    "a tag": ("cluster.env={A: !!binary aGk=}", "the tag !!binary"),
    "an escaped NUL": ('eval.prompts=["\\0"]', "NUL"),
    "NUL": ("run.dir=a\0b", "NUL"),
    "Latin-1": (f"data.path={LATIN_1}.jsonl", "not UTF-8"),
    "a long name": (f"run.dir={'a' * 300}", "longer than 255 bytes"),
    "a long name in bytes": (f"offload.path={'é' * 200}", "longer than 255 bytes"),
    "a long path": (f"run.dir={'a/' * 3000}", "longer than 3,800 bytes"),
    "a long model": (f"model={'a' * 300}", "not a known choice"),
    "devices": ("cluster.devices=100000", "less than or equal to 16384"),
    "nodes": ("cluster.nodes=1000000000", "more than 1,048,576"),
    "epochs": ("train.epochs=1e308", "train.epochs=1e308: expected less than"),
    "steps": (f"train.steps={10**400}", "expected less than"),
    "length": (f"data.max_length={10**400}", "data.max_length is more than"),
    "memory": ("hardware.memory_gib=1e308", "from 1e-9 to 1e12"),
}


@pytest.mark.parametrize(("override", "message"), OVERRIDES.values(), ids=OVERRIDES)
def test_a_value_is_refused(override, message):
    with pytest.raises(UserError, match=message) as refusal:
        compose(None, [override])
    assert len(str(refusal.value)) < 1000


def test_a_recipe_whose_name_cannot_name_a_run_needs_a_folder(written):
    recipe = written("train.seed: 1", f"{LATIN_1}.yaml")
    with pytest.raises(UserError, match=r"run\.dir=.* is not UTF-8"):
        compose(recipe)
    assert compose(recipe, ["run.dir=run"]).train.seed == 1


def test_a_long_first_setting_is_no_file_name():
    setting = f"data.system={'a' * 300}"
    assert split_settings([setting]) == (None, [setting])


@pytest.fixture
def exit_code(monkeypatch):
    def of(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardwise", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code

    logger = logging.getLogger("shardwise")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    yield of
    logger.setLevel(level)


@pytest.mark.parametrize("command", ["plan", "status", "report", "stop"])
def test_a_long_argument_exits_2(exit_code, command):
    assert exit_code(command, "a" * 300) == 2


@pytest.mark.parametrize(("number", "code"), [(errno.EACCES, 2), (errno.ENOSPC, 1)])
def test_an_error_of_the_file_system_names_the_file(exit_code, monkeypatch, capsys, number, code):
    def fail(*_):
        raise OSError(number, "It failed", "some/file")

    monkeypatch.setattr("shardwise.commands.status.report_run", fail)
    assert exit_code("report", "run") == code
    assert "Cannot use some/file: It failed" in capsys.readouterr().err


def test_json_has_no_bare_nan(capsys):
    print_json({"losses": [math.nan, -math.inf, 0.5]})
    assert json.loads(capsys.readouterr().out) == {"losses": [None, None, 0.5]}
