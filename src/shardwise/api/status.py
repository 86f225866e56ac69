"""Where a run stands."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import Field, TypeAdapter

from shardwise.launchers.slurm.commands import SlurmError
from shardwise.launchers.slurm.jobs import Job
from shardwise.launchers.slurm.queue import first_error, job_log, job_of
from shardwise.rundir.checkpoints import list_checkpoints
from shardwise.rundir.folder import RunFolder
from shardwise.rundir.lock import Holder, RunLock
from shardwise.rundir.metrics import last_evaluation, last_lines, last_steps, seconds_left
from shardwise.rundir.state import RunState
from shardwise.rundir.submission import read_submission

log = logging.getLogger(__name__)

_SAMPLES = TypeAdapter(list[dict[str, str]])
_DIED = "The job died without saying why: it was killed, or its machine went down."


class RunStatus(RunState):
    """`run.json`, brought up to date, and what the metrics and SLURM add."""

    dir: Path
    job: Job | None = None
    log: Path | None = None
    model_dir: Path | None = None
    checkpoint_step: int | None = None
    loss: float | None = None
    eval_loss: float | None = None
    tokens_per_s: float | None = None
    seconds_left: float | None = None
    script: Path | None = Field(None, exclude=True)  # what starts the run, after `train` with `dry_run`
    samples: list[dict[str, str]] = Field([])


def status(run: str | Path) -> RunStatus:
    return run_status(RunFolder.existing(run))


def run_status(folder: RunFolder, jobs: Mapping[str, Job] | None = None) -> RunStatus:
    """`jobs` is SLURM's answer, where the caller has asked about many runs at once."""
    # The lock and SLURM come before the state: a job that ends records that before it lets go.
    holder, job_id = RunLock(folder.path).holder(), folder.state().job_id
    job, ask_slurm = None, job_id is not None and (holder is None or holder.job_id == job_id)
    try:
        job = job_of(folder, job_id, jobs) if ask_slurm else None
        answered = True
    except SlurmError as error:
        answered, silence = False, str(error).splitlines()[0]
    result = RunStatus(**folder.state().model_dump(), dir=folder.path, job=job)
    result.log = max(folder.logs.glob("*.log"), key=lambda path: path.stat().st_mtime, default=None)
    result.checkpoint_step = next((checkpoint.step for checkpoint in list_checkpoints(folder.checkpoints)), None)
    if answered:
        _correct(result, folder, holder)
    elif result.state in ("queued", "running"):
        log.warning("SLURM cannot be asked about job %s, so this may be out of date. %s", job_id, silence)
    if result.state == "finished" and folder.model.is_dir():
        result.model_dir = folder.model
    with suppress(OSError, ValueError):  # there is none, or it is not ours
        result.samples = _SAMPLES.validate_json(folder.samples_file.read_bytes())
    _add_metrics(result, folder)
    return result


def _correct(result: RunStatus, folder: RunFolder, holder: Holder | None) -> None:
    """A job that waits, dies or is cancelled cannot write that down."""
    job = result.job
    if job and not job.has_ended:
        if result.state != "finished":
            between_attempts = result.state == "queued" and job.state == "COMPLETING"
            result.state, result.error = "queued" if job.is_waiting or between_attempts else "running", None
        return
    if result.state not in ("queued", "running") or (holder and not job):
        return
    submission, own_log = read_submission(folder), job_log(folder.path, str(result.job_id))
    if submission and submission.tokenise_job and not result.inputs:
        own_log = job_log(folder.path, submission.tokenise_job)
    elif result.log != own_log and result.state == "running":  # a later `train`, and not the job
        result.state, result.error = "failed", _DIED
        return
    never_tokenised = not result.inputs and own_log.exists()
    if not never_tokenised and (job.state == "CANCELLED" if job else result.state == "queued"):
        result.state, result.step = "stopped", result.checkpoint_step or 0
    else:
        ended = job and f"SLURM ended job {job.id} as {job.state}."
        result.state, result.error = "failed", first_error(own_log) or ended or _DIED


def _add_metrics(result: RunStatus, folder: RunFolder) -> None:
    if steps := last_steps(folder.metrics_file):
        result.loss, result.tokens_per_s = steps[-1]["loss"], steps[-1]["tokens_per_s"]
        result.seconds_left = seconds_left(steps, result.total_steps)
        if result.state in ("running", "failed"):
            result.step = last_lines(folder.metrics_file, 1)[0]["step"]  # which may have been skipped
    if evaluation := last_evaluation(folder.metrics_file):
        result.eval_loss = evaluation["eval_loss"]
