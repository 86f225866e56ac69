"""A sweep's trials, ranked from what their folders hold."""

import logging
import math
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from shardwise.commands.status import run_status
from shardwise.commands.stop import stop_holder, stop_jobs
from shardwise.config import Config
from shardwise.config.documents import PATH_KEYS
from shardwise.config.groups import group_choices
from shardwise.config.schema.evaluation import LOSS
from shardwise.errors import UserError
from shardwise.files import typed_path, write_csv
from shardwise.launchers.slurm.queue import Jobs, jobs_of
from shardwise.report import publish_page
from shardwise.run.best import badness
from shardwise.run.folder import RunFolder
from shardwise.run.metrics import last_steps
from shardwise.run.state import State, UserScript, standing
from shardwise.sweep.comparable import incomparable
from shardwise.sweep.index import TrialEntry, read_index
from shardwise.sweep.next_rung import cancel_next_rung
from shardwise.sweep.waiting import Waiting, forget_waiting

log = logging.getLogger(__name__)

_RESULT_COLUMNS = ("eval_loss", "loss", "step", "total_steps", "tokens_per_s", "error", "score", "best_step", "cut_at")
_ORDER = ("finished", "running", "stopped", "queued", "created", "failed", "skipped")


class TrialStatus(BaseModel):
    dir: Path
    overrides: dict[str, str]
    state: State | Literal["skipped"]
    rank: int | None = None  # from 1, among the finished trials
    score: float | None = None  # the sweep's `metric`, at the best step
    best_step: int | None = None
    cut_at: int | None = None  # the rung of a halving sweep that it did not get past
    eval_loss: float | None = None  # the latest
    loss: float | None = None  # of the latest step
    step: int = 0
    total_steps: int = 0
    tokens_per_s: float | None = None
    error: str | None = None  # why it failed, or was skipped
    job_id: str | None = None
    log: Path | None = None
    seconds: float | None = None  # that its latest launch took
    user_script: UserScript | None = None
    select: str | None = Field(None, exclude=True)

    @property
    def standing(self) -> str:
        return standing(self.state, self.cut_at)


class SweepStatus(BaseModel):
    dir: Path
    metric: str  # the trials' `eval.select`; without held-out data, `loss`
    trials: list[TrialStatus]  # the best first, then the unfinished, the failed and the skipped
    best_command: str | None = None
    not_comparable: str | None = None  # why no trial has a rank
    scripts: list[Path] = []  # the arrays that this command wrote
    job_ids: list[str] = []  # and submitted

    @property
    def best(self) -> TrialStatus | None:
        return next((trial for trial in self.trials if trial.rank == 1), None)

    @property
    def keys(self) -> list[str]:
        """Those that vary."""
        return list(dict.fromkeys(key for trial in self.trials for key in trial.overrides))


def sweep_status(path: str | Path, jobs: Jobs | None = None) -> SweepStatus:
    """Also refreshes `results.csv`."""
    result = rank_trials(typed_path(path), jobs)
    with suppress(OSError):  # a sweep that cannot be written to can still be read
        write_csv(result.dir / "results.csv", _table(result))
    return result


def rank_trials(folder: Path, jobs: Jobs | None = None) -> SweepStatus:
    """`jobs` stands in for what SLURM would say."""
    entries = {RunFolder(folder / name): entry for name, entry in read_index(folder).trials.items()}
    jobs = jobs_of(list(entries)) if jobs is None else jobs
    trials = [_trial_status(run, entry, jobs) for run, entry in entries.items()]
    if any(trial.state in ("queued", "running") for trial in trials):  # or nothing is left to submit them
        waiting = Waiting.read(folder).names
        for trial in (trial for trial in trials if trial.dir.name in waiting):
            trial.state, trial.error, trial.job_id = "queued", None, None
    selects = Counter(trial.select for trial in trials if trial.select)
    metric = selects.most_common(1)[0][0] if selects else "loss"
    for trial in trials:
        trial.score = trial.loss if metric == "loss" else trial.score if trial.select == metric else None

    def score(trial: TrialStatus) -> float:
        return badness(metric, trial.score)

    trials.sort(key=lambda trial: (_ORDER.index(trial.state), score(trial)))
    result = SweepStatus(dir=folder, metric=metric, trials=trials)
    result.not_comparable = _not_comparable(trials, metric) if selects else None
    for rank, trial in enumerate([] if result.not_comparable else trials, 1):
        trial.rank = rank if trial.state == "finished" and score(trial) < math.inf else None
    result.best_command = _reproducing_command(result.best) if result.best else None
    return result


def _trial_status(run: RunFolder, entry: TrialEntry, jobs: Jobs | None) -> TrialStatus:
    if not run.exists():
        state: Literal["skipped", "created"] = "skipped" if entry.skipped else "created"
        return TrialStatus(dir=run.path, overrides=entry.overrides, state=state, error=entry.skipped)
    try:
        status = run_status(run, jobs)
    except UserError as error:  # one damaged trial must not hide the others
        return TrialStatus(dir=run.path, overrides=entry.overrides, state="failed", error=str(error))
    shared = {name: value for name, value in status if name in TrialStatus.model_fields}
    trial = TrialStatus(**shared, overrides=entry.overrides, score=status.best_score)
    trial.seconds = status.launches[-1].seconds if status.launches else None
    if not trial.select and status.eval_loss is not None:  # without best/, its last model is all that it has
        trial.select, trial.score = LOSS, status.eval_loss if status.step else None
    return trial


def _not_comparable(trials: list[TrialStatus], select: str) -> str | None:
    if len({trial.select for trial in trials if trial.state == "finished"} - {None}) > 1:
        return "The trials are not ranked, since they chose their best steps by different values of eval.select."
    finished = [RunFolder(trial.dir).state() for trial in trials if trial.state == "finished"]
    why = incomparable([(state.learned, state.fingerprints) for state in finished], select)
    return why and f"The evaluation scores are not comparable, so the trials are not ranked: {why}"


def _reproducing_command(trial: TrialStatus) -> str:
    """The trial's config.yaml holds everything. Its overrides are repeated for the reader, where they stand alone."""
    overrides = [f"{key}={value}" for key, value in trial.overrides.items() if _stands_alone(key, value)]
    again = trial.dir.parent.with_name(f"{trial.dir.parent.name}-{trial.dir.name}")
    command = "submit" if trial.job_id else "train"
    return shlex.join(["shardwise", command, str(RunFolder(trial.dir).config_file), *overrides, f"run.dir={again}"])


def _stands_alone(key: str, value: str) -> bool:
    """A relative path, a variable or a lab's own choice means something only beside the sweep's recipe."""
    section, dot, _ = key.partition(".")
    is_ours = section in Config.model_fields and (bool(dot) or value in group_choices(key))
    return is_ours and key not in PATH_KEYS and "${" not in value


def _table(result: SweepStatus) -> Iterator[list[object]]:
    keys = result.keys
    yield ["rank", "trial", "state", *keys, *_RESULT_COLUMNS]
    for trial in result.trials:
        values = [*map(trial.overrides.get, keys), *(getattr(trial, column) for column in _RESULT_COLUMNS)]
        yield [trial.rank, trial.dir.name, trial.standing, *values]


def stop_sweep(path: str | Path) -> SweepStatus:
    folder = typed_path(path)
    trials = [RunFolder(folder / name) for name in read_index(folder).trials]
    had_command = stop_holder(RunFolder(folder))
    forget_waiting(folder)
    try:
        had_next_rung = cancel_next_rung(folder)
    finally:  # running trials can be stopped without SLURM
        had_jobs = stop_jobs(trials)
    if not (had_command or had_next_rung or had_jobs):
        log.info("The sweep is not running.")
    return sweep_status(folder)


def report_sweep(path: str | Path, output: Path | None = None) -> Path:
    status = sweep_status(path)
    for trial in status.trials:
        RunFolder(trial.dir).check_no_script()
    return _publish(status, output)


def report_the_end(status: SweepStatus) -> None:
    """It never raises, since the trials' results are whole without it."""
    try:
        if any(trial.loss is not None for trial in status.trials):
            _publish(status, None)
    except Exception as error:
        log.warning("The sweep's report was not written: %s", error)


def _publish(status: SweepStatus, output: Path | None) -> Path:
    if not any(last_steps(RunFolder(trial.dir).metrics_file, 1) for trial in status.trials):
        raise UserError(f"No trial of {status.dir} has steps yet, so there is nothing to report.")
    from shardwise.report.sweep_page import sweep_page

    return publish_page(sweep_page(status.model_dump()), status.dir, output)
