import random
import statistics

import pytest

from shardwise.config import compose
from shardwise.config.axes import parse_axis
from shardwise.config.sweep import compose_sweep
from shardwise.errors import UserError


def chosen(*settings, recipe=None):
    return [trial.overrides for trial in compose_sweep(recipe, settings).trials]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-4,2e-5", ["1e-4", "2e-5"]),
        ("range(1,4)", ["1", "2", "3"]),
        ("range(0.1,0.4,0.1)", ["0.1", "0.2", "0.3"]),
        ("choice(true,'a,b')", ["true", "a,b"]),
        ("glob(zero*,exclude=zero0)", ["zero1", "zero2", "zero3"]),
        ("[q_proj,v_proj],[o_proj]", ["[q_proj,v_proj]", "[o_proj]"]),
        ("choice({path:'a b'},[x])", ["{path: a b}", "[x]"]),
        ("~/é.csv,it's,Bob's", ["~/é.csv", "it's", "Bob's"]),
        ("'Yes, sir',No", ["'Yes, sir'", "No"]),
        ("Yes\\, sir", ["Yes, sir"]),
        ("0123,12:00:00,0123", ["0123", "12:00:00"]),
    ],
)
def test_values(text, values):
    assert parse_axis("strategy", text) == values


def test_grid_has_each_combination_once_in_a_folder_of_its_own():
    sweep = compose_sweep(None, ["optim.lr=1e-4,1e-3", "strategy=ddp,zero2", "data.system='Yes, sir'"])
    found = [(trial.config.optim.lr, trial.config.strategy.name) for trial in sweep.trials]
    assert found == [(1e-4, "ddp"), (1e-4, "zero2"), (1e-3, "ddp"), (1e-3, "zero2")]
    assert {trial.config.data.system for trial in sweep.trials} == {"Yes, sir"}
    assert len({trial.config.run.dir for trial in sweep.trials}) == 4


def test_more_values_keep_the_folders_and_other_settings_do_not():
    def folders(*settings):
        return {trial.config.run.dir for trial in compose_sweep(None, settings).trials}

    assert folders("optim.lr=1,2", "train.seed=0,1") < folders("train.seed=0,1", "optim.lr=3,2,1", "cluster.time=5")
    assert folders("optim.lr=1,2").isdisjoint(folders("optim.lr=1,2", "train.steps=5"))


def test_random_search_is_seeded_log_uniform_and_can_grow():
    space = ["optim.lr=tag(log,interval(1e-6,1e-2))", "method.rank=int(interval(1,3))"]
    trials = chosen(*space, "sweep.trials=100")
    rates = [float(trial["optim.lr"]) for trial in trials]
    assert 1e-6 <= min(rates) < 3e-5 < statistics.median(rates) < 3e-4 < max(rates) <= 1e-2
    assert {trial["method.rank"] for trial in trials} == {"1", "2", "3"}
    assert chosen(*space, "sweep.trials=3") == trials[:3] != chosen(*space, "sweep.trials=3", "sweep.seed=1")
    assert len(chosen("train.seed=1,2", "sweep.trials=9")) == 2


@pytest.mark.parametrize(
    ("text", "first", "step", "count"),
    [
        ("range(0,10000)", 0, 1, 10_000),
        ("range(0,1000000000)", 0, 1, 10**9),
        ("shuffle(range(10,1000000010,5))", 10, 5, 2 * 10**8),
        ("sort(range(0,1000000000),reverse=true)", 10**9 - 1, -1, 10**9),
    ],
)
def test_draws_cover_the_whole_of_a_range(text, first, step, count):
    generator = random.Random("0 train.seed")  # trials' folders are named after these draws
    expected = [str(first + step * int(generator.random() * count)) for _ in range(5)]
    assert [trial["train.seed"] for trial in chosen(f"train.seed={text}", "sweep.trials=5")] == expected


def test_lists_of_questions_are_swept():
    sweep = compose_sweep(None, ["eval.prompts=[Where is my card?,Hi there],[Why?]"])
    assert [trial.config.eval.prompts for trial in sweep.trials] == [["Where is my card?", "Hi there"], ["Why?"]]


def test_sweep_in_a_recipe_and_the_command_line_wins(tmp_path):
    (tmp_path / "a.jsonl").touch()
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("sweep:\n  parallel: 2\n  optim:\n    lr: [1e-4, 1e-3]\n  data.path: a.jsonl,b/c\n")
    sweep = compose_sweep(str(recipe), ["optim.lr=5e-4"])
    assert [trial.config.data.path for trial in sweep.trials] == [str(tmp_path / "a.jsonl"), "b/c"]
    assert (sweep.parallel, sweep.trials[0].config.optim.lr) == (2, 5e-4)
    assert len(chosen(recipe=str(recipe))) == 4
    assert compose(str(recipe)).data.path is None


@pytest.mark.parametrize(("recipe", "trials"), [("lr_sweep", 6), ("random_sweep", 16)])
def test_shipped_sweeps(recipe, trials):
    assert len(chosen(recipe=recipe)) == trials


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("optim.lr=1", "nothing to sweep"),
        ("optim.lr=1,", "empty choice"),
        ("optim.lr=range(1,", "not a sweep"),
        ("optim.lr=interval(1,2)", "sweep.trials=20"),
        ("optim.lr=tag(log,interval(0,2))", "above 0"),
        ("optim.lr=1,fast", "optim.lr=fast"),
        ("optim.lrr=1,2", "Did you mean optim.lr"),
        ("strategy=zero2,zeor3", "Did you mean zero3"),
        ("optim.lr=1,2 sweep.trails=3", "Did you mean sweep.trials"),
        ("optim.lr=1,2 sweep.parallel=0", "at least 1"),
        ("train.seed=range(1000000000)", "more than 10,000 trials"),
        ("train.seed=range(0,1e50)", "more than 10,000 trials"),
        ("train.seed=range(0,inf)", "finite numbers"),
        ("train.seed=range(0,5,nan)", "finite numbers"),
        ("optim.lr=interval(nan,1) sweep.trials=2", "finite numbers"),
        ("optim.lr=interval(-1e308,1e308) sweep.trials=2", "finite numbers"),
        pytest.param(f"train.seed={'int(' * 999}1{')' * 999}", "20 levels", id="deep"),
        pytest.param(f"train.seed=range({'9' * 5000})", "not a sweep", id="digits"),
        pytest.param(f"train.seed=1,2 sweep.trials={'9' * 5000}", "whole number", id="digits of trials"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(UserError, match=message):
        compose_sweep(None, settings.split())
