import random
import shlex
import signal

import pytest

from shardwise.commands.status import status
from shardwise.sweep.halving import Progress, standings
from shardwise.sweep.results import sweep_status
from tests.launchers.project import losses
from tests.processes import command_line, shardwise, started, wait_until
from tests.report.test_report import Page


def played(scores, factor, total=81, select="eval_loss", failed=()):
    """`scores` gives each trial's score from the step. Returns how far each came, and where it was cut."""
    trials = dict.fromkeys(scores, Progress(total))
    while (now := standings(trials, factor, select, failed)).waiting:
        for name, rung in now.waiting.items():
            line = {"step": rung or total, select: scores[name](rung or total)}
            trials[name] = Progress(total, line["step"], not rung, [*trials[name].evaluations, line])
    return {name: trial.step for name, trial in trials.items()}, now.cut


def constant(values):
    return {name: lambda _, value=value: value for name, value in enumerate(values)}


@pytest.mark.parametrize("total", [9, 10, 26, 100, 1001])
def test_nine_trials_cost_at_most_a_third_of_the_grid(total):
    steps, cut = played(constant(range(9)), 3, total)
    assert list(steps.values()) == [total, *[total // 3] * 2, *[total // 9] * 6]
    assert sum(steps.values()) <= 9 * total / 3
    assert cut == {name: steps[name] for name in range(1, 9)}


def test_the_best_trial_always_finishes_and_every_other_finishes_or_is_cut():
    dice = random.Random(0)
    for _ in range(200):
        count, total = dice.randint(1, 30), dice.randint(1, 100)
        values, select = dice.sample(range(99), count), dice.choice(["eval_loss", "eval_number"])
        steps, cut = played(constant(values), dice.randint(2, 5), total, select)
        assert steps[values.index((min if select == "eval_loss" else max)(values))] == total
        assert all(step == cut.get(name, total) for name, step in steps.items())


def test_a_trial_counts_at_its_best_step():
    overfits = {0: lambda step: 1 if step < 27 else 9}
    assert played(constant(range(1, 10)) | overfits, 3)[0][0] == 81


def test_the_loss_parts_trials_that_have_no_answer_right_yet():
    trials = {loss: Progress(9, 3, False, [{"step": 3, "eval_loss": loss, "eval_number": 0}]) for loss in (2, 1, 3)}
    assert standings(trials, 3, "eval_number").waiting == {1: None}


def test_a_diverged_or_failed_trial_leaves_its_place_to_the_next():
    assert played(constant([None, 1, 2]), 3)[0] == {0: 27, 1: 81, 2: 27}
    assert played(constant([0, 1, 2]), 3, failed=[0])[0] == {0: 0, 1: 81, 2: 27}


@pytest.mark.slow
def test_a_stopped_sweep_goes_on_and_a_cut_trial_can_too(recipe, tmp_path):
    folder, common = tmp_path / "sweep", [recipe, "train.steps=12", "data.eval_fraction=0.2"]
    words = ["sweep", *common, f"run.dir={folder}", "optim.lr=1e-6,1e-5,1e-4,3e-3", "sweep.halving=2"]
    with started(command_line(*words)) as command:
        wait_until(lambda: any(folder.glob("*/checkpoints/step-*")) or command.poll() is not None)
        command.send_signal(signal.SIGINT)
        assert command.wait(120) == 130, command.stdout.read()
    output = shardwise(*words)
    trials = sweep_status(folder).trials
    assert [(each.overrides["optim.lr"], each.standing, each.step) for each in trials] == [
        *[("3e-3", "finished", 12), ("1e-4", "cut", 6), ("1e-5", "cut", 3), ("1e-6", "cut", 3)]
    ]
    assert "cut" in Page(folder / "report.html").texts
    assert "by halving, at step 6" in shardwise("status", trials[1].dir)
    launches = [len(status(each.dir).launches) for each in trials]
    shardwise(*words)
    assert [len(status(each.dir).launches) for each in trials] == launches

    shardwise(*shlex.split(output.partition("can be resumed by itself:\n")[2].splitlines()[0])[1:])
    for trial in sweep_status(folder).trials[:2]:
        alone = tmp_path / trial.dir.name
        shardwise("train", *common, f"optim.lr={trial.overrides['optim.lr']}", f"run.dir={alone}")
        assert (trial.standing, losses(trial.dir)) == ("finished", pytest.approx(losses(alone), rel=1e-6))
