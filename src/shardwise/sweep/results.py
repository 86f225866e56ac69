"""A sweep's trials, ranked from what their folders hold."""

import csv
import io
import logging
import math
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from shardwise.commands.status import run_status
from shardwise.commands.stop import stop_holder, stop_jobs
from shardwise.config.recipes import PATH_KEYS
from shardwise.errors import UserError
from shardwise.files import typed_path, write_atomically
from shardwise.launchers.slurm.client import SlurmError
from shardwise.launchers.slurm.jobs import Job
from shardwise.launchers.slurm.queue import jobs_of
from shardwise.report import publish_page
from shardwise.run.folder import RunFolder
from shardwise.run.metrics import last_steps
from shardwise.run.state import State
from shardwise.sweep.index import TrialEntry, read_index

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"-?\d+(\.\d*)?(e[-+]?\d+)?", re.ASCII)
_RESULT_COLUMNS = ("eval_loss", "loss", "step", "total_steps", "tokens_per_s", "error")
_ORDER = ("finished", "running", "stopped", "queued", "created", "failed", "skipped")


class TrialStatus(BaseModel):
    dir: Path
    overrides: dict[str, str]
    state: State | Literal["skipped"]
    rank: int | None = None  # from 1, among the finished trials
    eval_loss: float | None = None
    loss: float | None = None  # of the latest step
    step: int = 0
    total_steps: int = 0
    tokens_per_s: float | None = None
    error: str | None = None  # why it failed, or was skipped
    job_id: str | None = None
    log: Path | None = None


class SweepStatus(BaseModel):
    dir: Path
    metric: Literal["eval_loss", "loss"]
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


def sweep_status(path: str | Path) -> SweepStatus:
    """Also refreshes `results.csv`."""
    result = rank_trials(typed_path(path))
    with suppress(OSError):  # a sweep that cannot be written to can still be read
        write_atomically(result.dir / "results.csv", _as_csv(result))
    return result


def rank_trials(folder: Path) -> SweepStatus:
    entries = {RunFolder(folder / name): entry for name, entry in read_index(folder).trials.items()}
    jobs = None
    with suppress(SlurmError):  # each unfinished trial then says that it cannot ask
        jobs = jobs_of(list(entries))
    trials = [_trial_status(run, entry, jobs) for run, entry in entries.items()]
    metric: Literal["eval_loss", "loss"] = "eval_loss" if any(t.eval_loss is not None for t in trials) else "loss"

    def score(trial: TrialStatus) -> float:
        value = getattr(trial, metric)
        return value if value is not None and math.isfinite(value) else math.inf

    trials.sort(key=lambda trial: (_ORDER.index(trial.state), score(trial)))
    result = SweepStatus(dir=folder, metric=metric, trials=trials)
    result.not_comparable = _not_comparable(trials) if metric == "eval_loss" else None
    for rank, trial in enumerate([] if result.not_comparable else trials, 1):
        trial.rank = rank if trial.state == "finished" and score(trial) < math.inf else None
    result.best_command = _reproducing_command(result.best) if result.best else None
    return result


def _trial_status(run: RunFolder, entry: TrialEntry, jobs: dict[str, Job] | None) -> TrialStatus:
    if not run.exists():
        state: Literal["skipped", "created"] = "skipped" if entry.skipped else "created"
        return TrialStatus(dir=run.path, overrides=entry.overrides, state=state, error=entry.skipped)
    try:
        status = run_status(run, jobs)
    except UserError as error:  # one damaged trial must not hide the others
        return TrialStatus(dir=run.path, overrides=entry.overrides, state="failed", error=str(error))
    shared = {name: value for name, value in status if name in TrialStatus.model_fields}
    return TrialStatus(**shared, overrides=entry.overrides)


def _not_comparable(trials: list[TrialStatus]) -> str | None:
    """Evaluation losses can be ranked only if they are taken over the same rows, and the same parts of them."""
    finished = [RunFolder(trial.dir).state() for trial in trials if trial.state == "finished"]
    if len({state.fingerprints.get("held_out") for state in finished} - {None}) < 2:
        return None
    return (
        "The evaluation losses are not comparable, so the trials are not ranked: they were taken over different "
        "held-out rows, or different parts of them. Give all the same held-out data and data.train_on, "
        "and a data.max_length that it fits in."
    )


def _reproducing_command(trial: TrialStatus) -> str:
    """The trial's config.yaml holds everything. Its overrides are repeated for the reader, but for relative paths."""
    overrides = [f"{key}={value}" for key, value in trial.overrides.items() if key not in PATH_KEYS]
    again = trial.dir.parent.with_name(f"{trial.dir.parent.name}-{trial.dir.name}")
    command = "submit" if trial.job_id else "train"
    return shlex.join(["shardwise", command, str(RunFolder(trial.dir).config_file), *overrides, f"run.dir={again}"])


def _as_csv(result: SweepStatus) -> str:
    keys, text = result.keys, io.StringIO()
    rows: list[list[object]] = [["rank", "trial", "state", *keys, *_RESULT_COLUMNS]]
    for trial in result.trials:
        values = [*map(trial.overrides.get, keys), *(getattr(trial, column) for column in _RESULT_COLUMNS)]
        rows.append([trial.rank, trial.dir.name, trial.state, *values])
    csv.writer(text).writerows(map(spreadsheet_cell, row) for row in rows)
    return text.getvalue()


def spreadsheet_cell(value: object) -> str:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    text = "" if value is None else str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text


def stop_sweep(path: str | Path) -> SweepStatus:
    folder = typed_path(path)
    trials = [RunFolder(folder / name) for name in read_index(folder).trials]
    if not (stop_holder(RunFolder(folder)) | stop_jobs(trials)):
        log.info("The sweep is not running.")
    return sweep_status(folder)


def report_sweep(path: str | Path, output: Path | None = None) -> Path:
    status = sweep_status(path)
    if not any(last_steps(RunFolder(trial.dir).metrics_file, 1) for trial in status.trials):
        raise UserError(f"No trial of {status.dir} has steps yet, so there is nothing to report.")
    from shardwise.report.sweep_page import sweep_page

    return publish_page(sweep_page(status.model_dump()), path, output)
