"""A run that has begun goes on with what it recorded, after a move, an upgrade or a new commit on the Hub."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from shardwise.commands.inputs import find_run
from shardwise.commands.pipeline import Pipeline
from shardwise.commands.train import train
from shardwise.commands.write import write_run
from shardwise.config import compose
from shardwise.config.sweep import compose_sweep
from shardwise.data import cache, order, prepare
from shardwise.data.prepared import keep_with_run, require_data
from shardwise.data.sources import hub_sets
from shardwise.data.sources.locate import Located
from shardwise.data.steps import Steps
from shardwise.errors import UserError
from shardwise.run.folder import RunFolder
from shardwise.run.metrics import append_metrics
from shardwise.stored import hub
from shardwise.sweep import start
from shardwise.sweep.moved import find_sweep
from shardwise.sweep.start import sweep
from tests.tiny import editing_state, save_model, save_rows, token_rows


@pytest.fixture
def here(project, tmp_path, monkeypatch, warm_launches):
    """The working folder is a project of its own, with a cache beside it."""
    folder = tmp_path / "project"
    shutil.copytree(project.folder / "model", folder / "model")
    for name in ("recipe.yaml", "train.jsonl", "eval.jsonl"):
        shutil.copy(project.folder / name, folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    return folder


def begin(*settings, recipe="recipe.yaml", fresh=False):
    """Leaves what a launch that failed after its first step would."""
    run = Pipeline(fresh=fresh).prepare(find_run(compose(recipe, settings)))
    with write_run(run):
        keep_with_run(run.inputs.data, run.folder)
        append_metrics(run.folder.metrics_file, {"step": 1, "loss": 1, "tokens_per_s": 1, "seconds": 1})
    return run


def move(folder, monkeypatch, name="renamed"):
    monkeypatch.chdir(folder := folder.rename(folder.with_name(name)))
    return folder


def upgrade(monkeypatch):
    """To a version that makes other tokens of the same files, with an empty cache."""
    build = prepare.build
    changes = {"data.max_length": 9, "data.overflow": "truncate"}
    monkeypatch.setattr(
        prepare, "build", lambda entry, folder: build(replace(entry, config=entry.config.replace(changes)), folder)
    )
    monkeypatch.setattr(cache, "version", lambda _: "next")


@pytest.mark.parametrize("data", ["train.jsonl", "[train.jsonl, eval.jsonl]", "../beside.jsonl"])
def test_the_same_command_finds_its_run_after_each_move(here, monkeypatch, data):
    shutil.copy("train.jsonl", "../beside.jsonl")
    name = begin(f"data.path={data}").folder.path.name
    for new_name in ("renamed", "again"):
        here = move(here, monkeypatch, new_name)
        assert RunFolder(here / "runs" / name).config().model.name == str(here / "model")
        assert find_run(compose(f"runs/{name}")).data.eval_path == str(here / "eval.jsonl")
        assert begin(f"data.path={data}").folder.path == here / "runs" / name
        for other in (f"data.path={data} train.seed=1", "data.path=eval.jsonl"):
            assert not RunFolder.of(find_run(compose("recipe.yaml", other.replace(", ", ",").split()))).exists()


def test_a_moved_run_is_still_found_after_fresh(here, monkeypatch):
    name = begin().folder.path.name
    here = move(here, monkeypatch)
    assert begin(fresh=True).folder.path == begin().folder.path == here / "runs" / name


def test_a_copy_is_found_after_it_has_been_continued_by_name(here, monkeypatch, tmp_path):
    name = begin().folder.path.name
    monkeypatch.chdir(copy := shutil.copytree(here, tmp_path / "copy"))
    assert begin(recipe=f"runs/{name}").folder.path == begin().folder.path == copy / "runs" / name


def test_a_moved_run_that_is_damaged_is_named(here, monkeypatch, caplog):
    name = begin().folder.path.name
    here = move(here, monkeypatch)
    (here / "runs" / name / "run.json").write_text("")
    find_run(compose("recipe.yaml"))
    assert f"If {here / 'runs' / name} is this run" in caplog.text


def test_a_moved_sweep_is_found_with_a_damaged_trial_and_after_fresh(here, monkeypatch):
    monkeypatch.setattr(start, "run_trials", lambda *_: None)
    first = sweep(compose_sweep("recipe.yaml", ["optim.lr=1,2"]))
    (first.trials[0].dir / "run.json").write_text("")
    expected = move(here, monkeypatch) / "runs" / first.dir.name
    assert sweep(compose_sweep("recipe.yaml", ["optim.lr=3,4"]), fresh=True).dir == expected
    assert find_sweep(compose_sweep("recipe.yaml", ["optim.lr=3,4"])).dir == expected


def test_a_moved_sweep_keeps_its_folder_and_its_trials(here, monkeypatch):
    with (here / "recipe.yaml").open("a") as recipe:
        recipe.write("sweep: {data.eval_path: [train.jsonl, eval.jsonl]}\n")
    result = sweep(compose_sweep("recipe.yaml"), dry_run=True)
    here = move(here, monkeypatch)
    found = find_sweep(compose_sweep("recipe.yaml"))
    assert found.dir == here / "runs" / result.dir.name
    assert {trial.name for trial in found.trials} == {trial.dir.name for trial in result.trials}
    assert not find_sweep(compose_sweep("recipe.yaml", ["train.seed=1"])).dir.exists()


def test_sources_written_as_mappings_get_folders_of_their_own_and_a_misnamed_run_is_found(here):
    for name in ("train", "eval"):
        Path(f"{name}/r.yaml").parent.mkdir()
        Path(f"{name}/r.yaml").write_text(f"model: ../model\ndata.path: {{path: ../{name}.jsonl, weight: 2}}\n")
    first, second = compose("train/r.yaml"), compose("eval/r.yaml")
    assert first.run.dir != second.run.dir
    train(first.replace({"run.dir": "runs/r-00000000"}), dry_run=True)
    assert (find_run(first).run.dir, find_run(second).run.dir) == (str(here / "runs/r-00000000"), second.run.dir)


def test_an_upgrade_does_not_change_the_tokens_even_with_the_cache_gone(here, monkeypatch, tmp_path):
    begun = begin()
    shutil.rmtree(tmp_path / "cache")
    upgrade(monkeypatch)
    monkeypatch.chdir(shutil.copytree(here, tmp_path / "copy"))
    run = begin()
    assert run.inputs.data.fingerprint == begun.inputs.data.fingerprint

    shutil.rmtree(run.folder.tokens)
    with pytest.raises(UserError, match="tokenises the same files differently, and the run's own tokens are gone"):
        begin()


def test_a_run_of_the_first_release_keeps_its_cached_tokens_until_its_data_changes(here, monkeypatch, tmp_path, caplog):
    begun = begin()
    shutil.rmtree(begun.folder.tokens)
    with editing_state(begun.folder) as state:
        state.fingerprints = {name: state.fingerprints[name] for name in ("data", "model")}
    upgrade(monkeypatch)
    monkeypatch.chdir(shutil.copytree(here, tmp_path / "copy"))
    run = begin()
    assert run.inputs.data.folder == begun.inputs.data.folder
    assert "Its data now gives others" in caplog.text
    assert "sources" not in run.folder.state().fingerprints  # these files are not known to be the run's

    save_rows(Path("train.jsonl"), token_rows(13, seed=5))
    with pytest.raises(UserError, match=r"the training tokens differ.* or the version that began the run"):
        begin()


def test_new_commits_on_the_hub_change_nothing(here, monkeypatch, tmp_path):
    old, new, latest = "a" * 40, "b" * 40, ["a" * 40]
    for seed, commit in enumerate((old, new)):
        save_rows(save_model(tmp_path / commit, rms_norm_eps=1e-5 + seed) / "rows.jsonl", token_rows(13, seed))

    def data_set(request):
        commit = request.source.revision or latest[0]
        return Located(request, [tmp_path / commit / "rows.jsonl"], commit=commit)

    monkeypatch.setattr(hub, "_download", lambda model, files: tmp_path / (model.revision or latest[0]))
    monkeypatch.setattr(hub_sets, "downloaded", data_set)
    settings = ["model=org/model", "data.path=org/set"]
    begun = begin(*settings)
    latest[0] = new
    for kept in (begun.folder.tokens, tmp_path / "cache", begun.folder.tokens):
        shutil.rmtree(kept)
        run = begin(*settings)
        assert (run.inputs.weights.name, run.config.model.revision, run.inputs.fingerprints) == (
            old,
            old,
            begun.inputs.fingerprints,
        )
    with pytest.raises(UserError, match="the training tokens differ"):
        begin(*settings, f"data.revision={new}", f"run.dir={begun.folder.path}")
    assert begin(*settings, "run.dir=other").inputs.weights.name == new


def test_a_finished_run_learns_where_its_base_has_gone(here):
    folder = begin("run.dir=run", "train.steps=1").folder
    folder.model.mkdir()
    with editing_state(folder) as state:
        state.state, state.step = "finished", 1
    (here / "model").rename(here / "base")
    assert train(compose("recipe.yaml", ["run.dir=run", "train.steps=1", "model=./base"])).state == "finished"
    assert folder.state().inputs["weights"] == folder.config().model.name == str(here / "base")


@pytest.mark.parametrize("is_earlier", [True, False])
def test_a_run_keeps_its_order_and_its_sample_even_with_its_tokens_gone(here, monkeypatch, tmp_path, is_earlier):
    def first_steps(tokens):
        steps = Steps.of(tokens.train, run.asked.train)
        return [tokens.train.origin(index) for step in (1, 2) for index in steps.examples(step)]

    setting = "data.path=[{path: train.jsonl, weight: 0.8}]"
    monkeypatch.setattr(order, "MOST_TABLED", 100 if is_earlier else 4)
    run = begin(setting)
    expected = first_steps(run.inputs.tokens)
    if is_earlier:
        with editing_state(run.folder) as state:
            del state.fingerprints["order"]
    monkeypatch.setattr(order, "MOST_TABLED", 4)
    for gone in (tmp_path / "cache", run.folder.tokens):
        shutil.rmtree(gone)
        assert first_steps(begin(setting).inputs.tokens) == expected
        assert first_steps(require_data(run.folder, run.folder.state()).tokens) == expected
    assert (first_steps(begin(setting, "run.dir=new").inputs.tokens) != expected) == is_earlier


def test_a_budget_of_tokens_can_be_raised_but_not_lowered_or_swapped_for_steps(here):
    settings = ["run.dir=run", "data.max_length=64", "train.batch_size=2"]
    first = begin(*settings, "~train.steps", "train.tokens=2k").total_steps
    assert begin(*settings, "~train.steps", "train.tokens=4k").total_steps in (2 * first - 1, 2 * first)
    with pytest.raises(UserError, match=r"(?s)longer but not shorter.*train.tokens: 4000 -> 1000"):
        begin(*settings, "~train.steps", "train.tokens=1k")
    with pytest.raises(UserError, match="with a budget of tokens, each step has other examples"):
        begin(*settings)
