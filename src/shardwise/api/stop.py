"""Stopping a run or a sweep from another terminal."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from shardwise.api.status import RunStatus, run_status
from shardwise.api.sweep.results import SweepStatus, jobs_of, sweep_status
from shardwise.files import typed_path
from shardwise.launchers.slurm.commands import SlurmError
from shardwise.launchers.slurm.jobs import Job, cancel, forbid_requeue, read_job
from shardwise.launchers.slurm.queue import active_job, check_can_do_without_slurm
from shardwise.rundir.folder import RunFolder
from shardwise.rundir.lock import RunLock
from shardwise.rundir.submission import read_submission
from shardwise.rundir.sweep import read_index

log = logging.getLogger(__name__)

_LOCAL_POLL_SECONDS, _SLURM_POLL_SECONDS = 0.2, 2


def stop(run: str | Path) -> RunStatus:
    """Returns once the run has saved and its processes are gone."""
    folder = RunFolder.existing(run)
    if not (_stop_jobs([folder]) or _stop_holder(folder)):
        log.info("The run is not running.")
    return run_status(folder)


def stop_sweep(path: str | Path) -> SweepStatus:
    folder = typed_path(path)
    trials = [RunFolder(folder / name) for name in read_index(folder).trials]
    if not (_stop_holder(RunFolder(folder)) | _stop_jobs(trials)):
        log.info("The sweep is not running.")
    return sweep_status(folder)


def _stop_holder(folder: RunFolder) -> bool:
    lock = RunLock(folder.path)
    if lock.holder() is None:
        return False
    folder.request_stop()
    _wait(lambda: lock.holder() is not None, _LOCAL_POLL_SECONDS)
    folder.stop_file.unlink(missing_ok=True)
    return True


def _stop_jobs(runs: list[RunFolder]) -> bool:
    """Those that wait are cancelled. Those that run are asked, since `scancel` may not leave them time to save."""
    try:
        active = _active_jobs(runs)
    except SlurmError as error:
        return _stop_without_slurm(runs, error)
    for run, job in active.items():
        run.request_stop()  # a job that starts at this instant finds it too
        if not job.is_waiting:
            forbid_requeue(job.id)
        _cancel_tokenising(run, job)

    def any_left() -> bool:
        left = _active_jobs(list(active)).values()
        cancel(*(job.id for job in left if job.is_waiting))
        return bool(left)

    if any_left():
        _wait(any_left, _SLURM_POLL_SECONDS)
    for run in active:
        run.stop_file.unlink(missing_ok=True)
        if run.state().state in ("queued", "running") and not RunLock(run.path).holder():
            run.record_end("stopped", "request")
    return bool(active)


def _stop_without_slurm(runs: list[RunFolder], silence: SlurmError) -> bool:
    """A job that is running finds the request by itself. Of any other, nothing is known."""
    running = [run for run in runs if RunLock(run.path).holder()]
    for run in running:
        run.request_stop()
    for run in running:
        _stop_holder(run)
    for run in runs:
        if run not in running:
            check_can_do_without_slurm(run, silence)
    return bool(running)


def _active_jobs(runs: list[RunFolder]) -> dict[RunFolder, Job]:
    jobs = jobs_of(runs)
    return {run: job for run in runs if (job := active_job(run, jobs))}


def _cancel_tokenising(run: RunFolder, job: Job) -> None:
    submission = read_submission(run)
    if job.reason == "Dependency" and submission and submission.tokenise_job and read_job(submission.tokenise_job):
        cancel(submission.tokenise_job)


def _wait(is_busy: Callable[[], bool], poll_seconds: float) -> None:
    log.info("Waiting for the step to finish and be saved. It stops even if you leave with Ctrl-C.")
    while is_busy():
        time.sleep(poll_seconds)
