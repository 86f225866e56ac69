"""Recipes compose as they would in Hydra, and what Hydra would change or trip over is kept as typed, or refused."""

import json
import random
import shlex
import sys
from pathlib import Path

import hydra
import pytest
import yaml
from omegaconf import OmegaConf
from typer.testing import CliRunner

from shardwise.cli import app
from shardwise.config import compose
from shardwise.config.recipes import read_recipe
from shardwise.config.sweep import compose_sweep
from shardwise.config.text import flatten
from shardwise.errors import UserError
from shardwise.sweep.results import TrialStatus, _reproducing_command
from tests.processes import SHARDWISE, run


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    monkeypatch.delenv("UNSET", raising=False)


def write(**files):
    """A `__` in a name stands for a slash."""
    for name, text in files.items():
        path = Path(f"{name.replace('__', '/')}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text if isinstance(text, str) else yaml.safe_dump(text))


def composed(text, overrides="", **files):
    write(mine=text, **files)
    return compose(read_recipe("mine.yaml", ["lab"] * Path("lab").is_dir()), overrides.split())


def printed(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


KEYS = {"train": ("seed", "steps", "batch_size"), "checkpoint": ("keep", "every_steps")}


@pytest.mark.parametrize("seed", range(12))
def test_random_recipes_give_what_hydra_itself_gives(seed):
    generator = random.Random(seed)

    def some(group):
        keys = generator.sample(KEYS[group], generator.randint(1, len(KEYS[group])))
        return {key: generator.randint(1, 999) for key in keys}

    def recipe(*entries, last=()):
        entries = generator.sample([*entries, "_self_"], len(entries) + 1)
        return {"defaults": [*entries, *last], **{group: some(group) for group in KEYS}}

    write(**{f"lab__{group}__a": some(group) for group in KEYS})
    write(**{f"lab__{group}__b": {"defaults": ["a", "_self_"], **some(group)} for group in KEYS})
    write(lab__base=recipe({"train": "a"}, {"checkpoint": "b"}), lab__side=recipe())
    write(lab__middle=recipe("base", last=[{"override train": "b"}]))
    write(lab__extra__x="# @package _global_\n" + yaml.safe_dump(recipe(last=[{"override /checkpoint": "a"}])))
    write(lab__top=recipe("middle", "side") | {"optim": {"warmup_steps": "${train.seed}"}, "unit": 7})
    overrides = ["++train.seed=5", "++data.max_length=${unit}", "+optim.lr=0.5", "+extra=x"]
    overrides = overrides[: generator.randint(2, 4)]

    with hydra.initialize_config_dir(str(Path("lab").absolute()), version_base="1.3"):
        expected = flatten(OmegaConf.to_container(hydra.compose("top", overrides), resolve=True))
    del expected["unit"]
    found, defaults = compose(read_recipe("top", ["lab"]), overrides).settings(), compose().settings()
    assert {key: found[key] for key in found if key in expected or found[key] != defaults[key]} == expected | {
        "run.dir": found["run.dir"]
    }


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [zero3, {override strategy: ddp}, _self_]",
        "defaults: [zero3, {override /strategy: ddp}]",
        "defaults: [zero3, {strategy: ddp}]",
        "defaults: [_self_, /zero3, {/strategy: ddp}]",
        "defaults: [zero3.yaml]\nstrategy: ddp",
        "defaults: [zero3]\nstrategy: {name: ddp}",
        "defaults: [zero3]\nstrategy: ${choice}\nchoice: ddp",
        "defaults: [zero3, {strategy: '${oc.env:UNSET,ddp}'}]",
        "defaults: [zero3, {strategy: ddp}, {optional tuning: '${strategy}'}]",
    ],
)
def test_every_way_to_change_a_bases_choice(text):
    config = composed(text)
    assert (config.strategy.name, config.hardware.name, config.train.batch_size) == ("ddp", "a100_40gb", 64)
    assert composed(text, "strategy=zero1").strategy.name == "zero1"


def test_a_choice_leaves_nothing_of_the_one_before_and_wins_when_typed():
    text = "defaults: [{cluster: kempner}, _self_]\ncluster.devices: 2"
    assert (composed(text).cluster.partition, composed(text).cluster.devices) == ("kempner_h100", 2)
    typed = composed(text, "cluster=leonardo").cluster
    assert (typed.devices, typed.cpu_partition) == (4, None)
    assert composed("defaults: [_self_, {cluster: kempner}]\ncluster.devices: 2").cluster.devices == 4
    assert composed("defaults: [{override cluster: kempner}]").cluster.devices == 4


def test_each_files_paths_are_found_beside_it():
    write(shared__base="model: ./tiny\ndata: {path: '${name}.jsonl'}\nname: rows")
    Path("shared/tiny").mkdir()
    Path("shared/rows.jsonl").touch()
    config = composed("defaults: [./shared/base.yaml]")
    assert [config.model.name, config.data.path] == [
        str(Path.cwd() / "shared" / name) for name in ("tiny", "rows.jsonl")
    ]


def test_a_recipe_may_build_on_its_shipped_namesake():
    write(zero3="defaults: [zero3]\ntrain.seed: 3")
    assert (compose("zero3.yaml").strategy.name, compose("zero3.yaml").train.seed) == ("zero3", 3)


LAB = {
    "lab__nightly": "# The lab's usual run.\ndefaults: [lora_24gb, {cluster: ours}, {optim: gentle}, _self_]",
    "lab__cluster__ours": "# Our site.\npartition: gpu\ntime: 12:00:00\naccount: 0123\nhardware: old_card",
    "lab__hardware__old_card": "memory_gib: 11",
    "lab__optim__gentle": "lr: 1e-6",
    "lab__optim__bold": "lr: 1e-3\nweight_decay: 0.1",
    "lab__method__wide": "defaults: [lora]\nrank: 128",
    "lab__model__ours": "name: ${oc.env:SCRATCH}/llama",
}


def test_a_labs_folder_adds_recipes_and_choices():
    write(**LAB)
    recipe = read_recipe("nightly", ["lab"])
    config = compose(recipe, ["hardware=auto", "method=wide", "model=ours"])
    cluster, method = config.cluster, config.method
    assert (cluster.name, cluster.time, cluster.account, config.optim.lr) == ("ours", "12:00:00", "0123", 1e-6)
    assert (config.hardware.name, config.hardware.memory_gib) == ("old_card", 11)
    assert (method.name, method.rank, config.model.name) == ("lora", 128, "/scratch/me/llama")
    trials = compose_sweep(recipe, ["optim=glob(*)"]).trials
    assert [(trial.config.optim.lr, trial.config.optim.weight_decay) for trial in trials] == [(1e-3, 0.1), (1e-6, 0)]

    listed = [line.split(maxsplit=1) for line in printed("recipes", "--config-dir", "lab").splitlines()]
    assert ["nightly", "The lab's usual run."] in listed and ["cluster=ours", "Our site."] in listed
    assert printed("recipes", "nightly", "--config-dir", "lab") == LAB["lab__nightly"]
    command = json.loads(printed("plan", "nightly", "--config-dir", "lab", "cluster=local", "--json"))["command"]
    assert f"nightly --config-dir={Path.cwd() / 'lab'} " in command


def test_a_labs_choice_builds_on_another_of_its_own():
    write(
        **LAB, lab__cluster__long="defaults: [ours]\ntime: 2-0", lab__hardware__more="defaults: [old_card]\nhost_gib: 9"
    )
    config = composed("", "cluster=long hardware=more")
    assert (config.cluster.name, config.cluster.partition, config.cluster.time) == ("ours", "gpu", "2-0")
    assert (config.hardware.name, config.hardware.memory_gib, config.hardware.host_gib) == ("old_card", 11, 9)


def test_the_command_that_plan_prints_keeps_a_labs_choices():
    write(lab__strategy__tuned="defaults: [zero3]\ndeepspeed: {reduce_bucket_size: 1e6}")
    write(lab__offload__fast="defaults: [nvme]\npath: /swap")
    settings = ["zero3", "strategy=tuned", "offload=fast", "--config-dir", "lab"]
    _, _, *words = shlex.split(json.loads(printed("plan", *settings, "--json"))["command"])
    planned, suggested = (yaml.safe_load(printed("train", *each, "--cfg")) for each in (settings, words))
    assert [suggested[key] for key in ("strategy", "offload")] == [planned[key] for key in ("strategy", "offload")]


def test_the_command_that_repeats_a_trial_needs_neither_the_lab_nor_the_recipe():
    overrides = {"optim": "bold", "method": "wide", "size": "1b", "method.alpha": "${size}", "strategy": "ddp"}
    trial = TrialStatus(dir=Path("sweep/trial"), overrides=overrides | {"train.seed": "1"}, state="finished")
    assert shlex.split(_reproducing_command(trial))[3:-1] == ["strategy=ddp", "train.seed=1"]


def test_any_spelling_of_an_engines_option_overrides_another():
    short, full = (
        "strategy.deepspeed.max_live_parameters",
        "strategy.deepspeed.zero_optimization.stage3_max_live_parameters",
    )
    for first, second in [(short, full), (full, short)]:
        base = {"strategy": "zero3", first: 1}
        assert composed({"defaults": ["base"], second: 2}, base=base).options == {full: 2}
        assert composed(base, f"{second}=3").options == {full: 3}
        assert composed(base, f"~{second}").options == composed(base, f"{second}=null").options == {}


def test_a_section_may_be_a_variable_and_a_variable_a_folders_name():
    text = "shared: {lr: 3e-3}\noptim: ${shared}\nproject: a\nmonitor.project: ${project}"
    config = composed(text, "project=b optim.eps=1 +cluster.env={A:1,B:x:y}", project__env="")
    assert (config.optim.lr, config.optim.eps, config.monitor.project) == (3e-3, 1, "b")
    assert config.cluster.env == {"A": "1", "B": "x:y"}


def test_interpolation():
    text = """
    root: ${oc.env:SCRATCH}/${model.name}
    run.dir: ${root}-${optim.lr}-${cluster.account}
    model: org/${size}
    size: 007
    method: {name: lora, alpha: '${.rank}'}
    monitor: {project: '${train.seed} \\${kept}', trackers: ['${oc.env:UNSET,wandb}']}
    cluster.account: 0123
    """
    config = composed(text, "method.rank=4 data.max_length=${train.batch_size}")
    assert config.run.dir == "/scratch/me/org/007-0.0002-0123"
    assert (config.method.alpha, config.data.max_length) == (4, 8)
    assert (config.monitor.project, config.monitor.trackers) == ("0 ${kept}", ["wandb"])
    assert composed(text, "size=1b").model.name == "org/1b"


def test_what_is_overridden_is_never_resolved():
    text = "root: ${oc.env:UNSET}\nrun.dir: ${root}\nmodel: ${oc.env:UNSET}\ndata.path: ???"
    assert composed(text, "run.dir=/run model=a/b data.path=c/d").run.dir == "/run"


@pytest.mark.parametrize("text", ["${HOME}", "${oc.env:UNSET}", "${A:-${B#*/}} ${", "\\${x} \\\\${y}", "???"])
def test_free_text_and_shell_keep_theirs(text):
    written = {"data.system": text, "eval.prompts": [text], "cluster.setup": [text], "cluster.env.A": text}
    written |= {"cluster.sbatch": [f"--comment={text}"], "cluster.container": text}
    assert written.items() <= composed(written).settings().items()


@pytest.mark.parametrize("text", ["${HOME}", "${A:-${B#*/}} ${", "\\${x} \\\\${y} \\"])
def test_text_stays_text_where_it_is_referred_to_and_printed(text):
    config = composed({"data.system": text, "monitor.project": "<${data.system}>"})
    write(again=printed("train", "mine.yaml", "--cfg"))
    assert config.monitor.project == f"<{text}>" and compose("again.yaml") == config


def test_a_runs_config_is_resolved_and_read_as_it_is(monkeypatch):
    config = composed("offload.path: ${oc.env:SCRATCH}/\\${x}\nrun.dir: run")
    write(run__config=config.to_yaml())
    Path("run/run.json").write_text("{}")
    monkeypatch.delenv("SCRATCH")
    assert compose("run") == config and config.offload.path == "/scratch/me/${x}"


def test_adding_and_deleting(caplog):
    text = "defaults: [{cluster: kempner}]\nstrategy.name: zero2\ntrain: {steps: 5, seed: 1}\ncluster.env: {A: a, B: b}"
    config = composed(text, "+train.epochs=2 ++train.seed=3 ~train.steps ~cluster ~strategy ~cluster.env.A=a")
    assert (config.train.epochs, config.train.seed, config.train.steps) == (2, 3, None)
    assert (config.cluster.name, config.cluster.env, config.strategy.name) == ("local", {"B": "b"}, "auto")
    assert not caplog.text
    assert composed(text, "~train +train.steps=2").train.seed == 0
    assert composed(text, "+root=/r run.dir=${root}/x").run.dir == "/r/x"
    assert composed(text, "strategy=null").strategy.name == "zero2" and "write ~strategy" in caplog.text
    assert composed(text, "+train.seed=4").train.seed == 4 and "as by ++train.seed" in caplog.text


def test_a_sweep_is_inherited_and_resolved_for_each_trial(monkeypatch):
    text = (
        "defaults: [lr_sweep]\nmethod.alpha: ${method.rank}\ndata.path: ${oc.env:SCRATCH}/a\nsweep.seed: ${train.seed}"
    )
    write(mine=text)
    sweep = compose_sweep("mine.yaml", ["~sweep.optim.lr"])
    assert [trial.config.method.alpha for trial in sweep.trials] == [8, 32]
    assert compose_sweep("mine.yaml", ["~sweep.optim.lr", "method.rank=4,8"]).dir == sweep.dir
    write(again=(shown := printed("sweep", "mine.yaml", "~sweep.optim.lr", "--cfg", "job")))
    assert compose("again.yaml") == sweep.trials[0].config and '# - {"method.rank": "32"}' in shown
    assert len(compose_sweep("mine.yaml", ["run.dir=${now:%f}"]).trials) == 6
    monkeypatch.setenv("SCRATCH", "/other")
    assert compose_sweep("mine.yaml", ["~sweep.optim.lr"]).dir != sweep.dir
    with pytest.raises(UserError, match="cannot refer to a key that varies"):
        compose_sweep("mine.yaml", ["run.dir=${method.rank}"])


@pytest.mark.parametrize("command", ["train", "submit", "plan", "data", "doctor"])
def test_cfg_prints_and_does_nothing_else(command):
    assert yaml.safe_load(printed(command, "zero3", "--cfg", "~train.batch_size"))["train"]["batch_size"] == 8
    assert not list(Path().iterdir())


GROWING = "a0: xxxxxxxxxx\n" + "".join(f"a{n + 1}: {f'${{a{n}}}' * 10}\n" for n in range(12)) + "run.dir: ${a12}"
DOUBLING = {f"r{n}": f"defaults: [r{n + 1}, r{n + 1}]" for n in range(30)} | {"r30": ""}
REFUSED = {
    "a cycle of recipes": (
        "defaults: [a]",
        "",
        {"a": "defaults: [mine]"},
        "a.yaml: defaults: mine.yaml -> a.yaml -> mine",
    ),
    "its own base": ("defaults: [mine]", "", {}, "mine.yaml -> mine.yaml is a cycle"),
    "a cycle of choices": ("method: a", "", {"method__a": "defaults: [b]", "method__b": "defaults: [a]"}, "a cycle"),
    "a cycle of keys": (
        "train: {seed: '${train.steps}', steps: '${train.seed}'}",
        "",
        {},
        r"mine.yaml: train\..* cycle",
    ),
    "a relative cycle": ("train: {seed: '${.steps}', steps: '${.seed}'}", "", {}, "mine.yaml: train.s.*Recursive"),
    "an unset variable": ("defaults: [a]", "", {"a": "run.dir: ${oc.env:UNSET}"}, "a.yaml: run.dir=.*UNSET is not set"),
    "one in a choice": ("cluster: ${oc.env:UNSET}", "", {}, "mine.yaml: cluster.*UNSET is not set"),
    "one in the list": ("defaults: [{cluster: '${oc.env:UNSET}'}]", "", {}, "mine.yaml: cluster.*UNSET is not set"),
    "a shell's variable": ("", "offload.path=${TMPDIR}", {}, r"no key TMPDIR.*\$\{oc.env:NAME\}"),
    "an open brace": ("run.dir: a${b", "", {}, "mine.yaml: run.dir=.*cannot be resolved"),
    "a resolver": ("run.dir: ${eval:1+1}", "", {}, "mine.yaml: run.dir=.*Unsupported interpolation type eval"),
    "growth": (GROWING, "", {}, "more than 100,000 characters"),
    "too many files": ("defaults: [r0]", "", DOUBLING, "more than 200 files"),
    "an unknown choice": ("defaults: [{strategy: zero4}]", "", {}, "mine.yaml: strategy=zero4 .* Did you mean zero3"),
    "one in a base": ("defaults: [a]", "", {"a": "method: lorra"}, "a.yaml: method=lorra"),
    "an unknown group": ("defaults: [{stratgy: ddp}]", "", {}, "mine.yaml: stratgy is not a known group. Did you mean"),
    "an unknown base": ("defaults: [zeor3]", "", {}, "mine.yaml: defaults: no zeor3 .* Did you mean zero3"),
    "a bad key in a base": ("defaults: [a]", "", {"a": "train.stepz: 1"}, "a.yaml: train.stepz"),
    "a package": ("defaults: [sub/a]", "", {"sub__a": "train.seed: 1"}, "a.yaml: sub.train.seed .*@package _global_"),
    "no list": ("defaults: zero3", "", {}, "mine.yaml: defaults must be a list"),
    "a mapping": ("defaults: {strategy: ddp}", "", {}, "mine.yaml: defaults must be a list"),
    "two in one entry": ("defaults: [{strategy: ddp, method: lora}]", "", {}, "mine.yaml: defaults: .*Too many keys"),
    "two selves": ("defaults: [_self_, _self_]", "", {}, "Duplicate _self_ defined in .*mine.yaml"),
    "chosen twice": ("defaults: [{strategy: ddp}]\nstrategy: zero1", "", {}, "mine.yaml: strategy is chosen twice"),
    "a lost override": ("defaults: [a, {override method: lora}]", "", {"a": "method.name: full"}, "has no effect"),
    "a missing value": ("data.path: ???", "", {}, r"mine.yaml: data.path is \?\?\?"),
    "a missing choice": ("defaults: [{model: '???'}]", "", {}, "must be given: model=VALUE"),
    "an unused variable": ("root: /x", "", {}, "mine.yaml: root is not a known key"),
    "one that only text names": ("to: French\ndata.system: In ${to}", "", {}, "mine.yaml: to is not a known key"),
    "a misspelt one": ("paths: {runs: a}\nrun.dir: ${paths.runs}", "paths.run=b", {}, "paths.run is not a known key"),
    "an added one": ("", "+train.stepz=1", {}, "Did you mean train.steps"),
    "nothing to delete": ("", "~train.steps", {}, "nothing to delete"),
    "no choice to delete": ("", "~strategy", {}, "nothing to delete"),
    "another value": ("train.steps: 3", "~train.steps=4", {}, "train.steps is 3"),
    "another choice": ("defaults: [zero3]", "~strategy=zero2", {}, "strategy is zero3"),
    "no model": ("defaults: [{override model: null}]", "", {}, "mine.yaml: no model is left"),
    "a section as text": ("run.dir: runs/${strategy}", "", {}, "mine.yaml: run.dir=.*strategy is a section"),
    "an object": ("optim: {_target_: os.system}", "", {}, "mine.yaml: optim._target_ .* build no objects"),
    "a search path": ("hydra: {searchpath: ['pkg://this']}", "", {}, "mine.yaml: hydra.searchpath is not a known key"),
    "a launcher": ("defaults: [{override hydra/launcher: x}]", "", {}, "mine.yaml: defaults: .*hydra/launcher"),
    "several numbers": ("", "optim.lr=1e-4,3e-4", {}, "use `shardwise sweep`"),
    "several choices": ("", "strategy=zero2,zero3", {}, "use `shardwise sweep`"),
    "several models": ("", "model=a/b,c/d", {}, "use `shardwise sweep`"),
    "a range": ("", "train.seed=range(3)", {}, "use `shardwise sweep`"),
}


@pytest.mark.parametrize(("text", "overrides", "files", "message"), REFUSED.values(), ids=REFUSED)
def test_a_mistake_names_its_file_and_its_key(text, overrides, files, message):
    with pytest.raises(UserError, match=message) as refusal:
        composed(text, overrides, **files)
    assert "__" not in str(refusal.value).replace(str(Path.cwd()), "") and "this" not in sys.modules


def test_through_the_command_a_mistake_exits_2_without_torch():
    write(mine="defaults: [zero3]\nrun.dir: ${oc.env:UNSET}")
    result = run([sys.executable, "-X", "importtime", SHARDWISE, "train", "mine.yaml"])
    assert result.returncode == 2 and "UNSET is not set" in result.stdout
    assert "Traceback" not in result.stdout and " torch\n" not in result.stdout
    assert "is not a folder" in run([SHARDWISE, "plan", "--config-dir", "nowhere"]).stdout
