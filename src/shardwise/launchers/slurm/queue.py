"""The job that belongs to a run folder, and its log."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from shardwise.errors import UserError
from shardwise.files import is_elsewhere
from shardwise.launchers.slurm.client import SlurmError
from shardwise.launchers.slurm.jobs import Job, read_job, read_jobs
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock
from shardwise.run.submission import read_submission


def job_of(folder: RunFolder, job_id: str | None, known: Mapping[str, Job] | None = None) -> Job | None:
    """None when SLURM has forgotten the job, or has given its id to another. `known` saves asking."""
    submission = read_submission(folder) if job_id else None
    if not (job_id and submission) or is_elsewhere(submission.folder, folder.path):  # the job is the original's
        return None
    job = read_job(job_id) if known is None else known.get(job_id)
    return job if job and job.name == submission.job_name else None


def last_job_id(folder: RunFolder) -> str | None:
    """Of a run that is not finished. A damaged run.json names none; whoever needs more of it will say so."""
    with suppress(UserError):
        state = folder.state()
        return state.job_id if state.state != "finished" else None
    return None


def release_ended_job(folder: RunFolder, known: Mapping[str, Job] | None = None) -> Job | None:
    """Frees the run of the lock that an ended job has left. Returns the job if it still waits or runs."""
    job_id = last_job_id(folder)
    job, lock = job_of(folder, job_id, known), RunLock(folder.path)
    if job and job.has_ended and (holder := lock.holder()) and holder.job_id == job_id:
        lock.break_lock()
    return job if job and not job.has_ended else None


def jobs_of(runs: list[RunFolder]) -> dict[str, Job]:
    """SLURM's view of the unfinished ones, from one call."""
    return read_jobs(filter(None, map(last_job_id, runs)))


def check_not_queued(folder: RunFolder) -> None:
    try:
        job = release_ended_job(folder)
    except SlurmError as silence:
        check_can_do_without_slurm(folder, silence)
        return
    if job:
        raise UserError(
            f"{folder.path} is in use by SLURM job {job.id} ({job.state.lower()}). "
            "Stop it with `shardwise stop`, or choose another run.dir."
        )


def check_can_do_without_slurm(folder: RunFolder, silence: SlurmError) -> None:
    """No answer means that the job may still be there. A folder that was taken off its cluster has none."""
    submission = read_submission(folder)
    if not (submission and (job_id := last_job_id(folder))) or is_elsewhere(submission.folder, folder.path):
        return
    is_at_rest = folder.state().state not in ("queued", "running") or not submission.folder.exists()
    if shutil.which("squeue") or not is_at_rest:
        raise UserError(
            f"SLURM job {job_id} may still be using {folder.path}, and SLURM cannot be asked "
            f"({str(silence).splitlines()[0].split('. ')[0]}). Try again where squeue answers, or work on a copy."
        )


def job_log(folder: Path, job_id: str) -> Path:
    return folder / "logs" / f"slurm-{job_id}.log"
