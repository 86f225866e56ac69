"""The job that belongs to a run folder, and its log."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from shardwise.errors import UserError, first_line
from shardwise.files import is_elsewhere
from shardwise.launchers.slurm.client import SlurmError
from shardwise.launchers.slurm.jobs import Job, read_job, read_jobs
from shardwise.launchers.slurm.options import job_name
from shardwise.launchers.slurm.sbatch import finish_submissions
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock, slurm_attempt
from shardwise.run.submission import read_submission

# Each cluster's jobs by id, with None for those that it has forgotten; or why it could not be asked.
Answer = Mapping[str, Job | None] | SlurmError
Jobs = Mapping[str | None, Answer]


def cluster_of(folder: RunFolder) -> str | None:
    """SLURM's `-M`, as the run was last submitted."""
    return submission.slurm_cluster if (submission := read_submission(folder)) else None


def job_of(folder: RunFolder, job_id: str | None, known: Jobs | None = None) -> Job | None:
    """None when SLURM has forgotten the job, or has given its id to another. `known` saves asking."""
    submission = read_submission(folder) if job_id else None
    if not (job_id and submission) or is_elsewhere(submission.folder, folder.path):  # the job is the original's
        return None
    if isinstance(answer := (known or {}).get(submission.slurm_cluster, {}), SlurmError):
        raise answer.with_traceback(None)
    if known is None or (known and job_id not in answer and job_id == last_job_id(folder)):  # it is newer than that
        job = read_job(job_id, submission.slurm_cluster)
    else:
        job = answer.get(job_id)
    if job and job.restarts is not None:
        job.restarts = submission.restarts_of(job.id, job.restarts)
    return job if job and job.name == submission.job_name else None


def live_job(folder: Path, job_id: str | None, name: str | None, cluster: str | None) -> Job | None:
    """For a folder that is no run's: its job, while that waits or runs. Ids come round again, so the name must fit."""
    job = read_job(job_id, cluster) if job_id else None
    return job if job and not job.has_ended and job.name == (name or job_name(folder)) else None


def last_job_id(folder: RunFolder) -> str | None:
    """Of a run that is not finished. A damaged run.json names none; whoever needs more of it will say so."""
    with suppress(UserError):
        state = folder.state()
        return state.job_id if state.state != "finished" else None
    return None


def release_ended_job(folder: RunFolder, known: Jobs | None = None) -> Job | None:
    """Frees the run of the lock that an ended job has left. Returns the job if it still waits or runs."""
    job_id = last_job_id(folder)
    job, lock = job_of(folder, job_id, known), RunLock(folder.path)
    if last_job_id(folder) != job_id:  # the run has passed to another job meanwhile
        return release_ended_job(folder, known)
    if job and job.has_ended and (holder := lock.holder()) and holder.job_id == job_id:
        lock.break_lock()
    return job if job and not job.has_ended else None


def live_jobs(runs: list[RunFolder]) -> dict[RunFolder, Job]:
    """Those that wait or run, but for this process's own. A finished run's may still be tidying up."""
    ids = {}
    for run in runs:
        with suppress(UserError):
            ids[run] = run.state().job_id
    known = _read_all(ids)
    jobs = {run: job_of(run, job_id, known) for run, job_id in ids.items()}
    return {run: job for run, job in jobs.items() if job and not job.has_ended and not is_this_job(job)}


def jobs_of(runs: list[RunFolder]) -> Jobs:
    """SLURM's view of the unfinished ones, from one call for each cluster."""
    return _read_all({run: last_job_id(run) for run in runs})


def _read_all(job_ids: Mapping[RunFolder, str | None]) -> Jobs:
    ids: dict[str | None, list[str]] = {}
    for run, job_id in job_ids.items():
        if job_id:
            ids.setdefault(cluster_of(run), []).append(job_id)
    jobs: dict[str | None, Answer] = {None: {}}
    for cluster, asked in ids.items():
        try:
            jobs[cluster] = {**dict.fromkeys(asked), **read_jobs(asked, cluster)}
        except SlurmError as silence:
            jobs[cluster] = silence
    return jobs


def recorded_jobs(folder: RunFolder) -> list[str | None]:
    submission = read_submission(folder)
    return [last_job_id(folder), *([submission.tokenise_job, submission.shards_job] if submission else [])]


def check_not_queued(folder: RunFolder) -> None:
    finish_submissions(folder.launch, lambda: recorded_jobs(folder))
    try:
        job = release_ended_job(folder)
    except SlurmError as silence:
        check_can_do_without_slurm(folder, silence)
        return
    if job and not is_this_job(job):
        raise UserError(
            f"{folder.path} is in use by SLURM job {job.id} ({job.state.lower()}). "
            "Stop it with `shardwise stop`, or choose another run.dir."
        )


def is_this_job(job: Job) -> bool:
    """Whether this process is part of it."""
    return job.id == slurm_attempt()[0] and job.name == os.environ.get("SLURM_JOB_NAME")


def check_can_do_without_slurm(folder: RunFolder, silence: SlurmError) -> None:
    """No answer means that the job may still be there. A folder that was taken off its cluster has none."""
    submission = read_submission(folder)
    if not (submission and (job_id := last_job_id(folder))) or is_elsewhere(submission.folder, folder.path):
        return
    is_at_rest = folder.state().state not in ("queued", "running") or not submission.folder.exists()
    if shutil.which("squeue") or not is_at_rest:
        raise UserError(
            f"SLURM job {job_id} may still be using {folder.path}, and SLURM cannot be asked "
            f"({first_line(silence).split('. ')[0]}). Try again where squeue answers, or work on a copy."
        )


def job_log(folder: Path, job_id: str) -> Path:
    return folder / "logs" / f"slurm-{job_id}.log"


def starting_mark(folder: Path, job_id: str) -> Path:
    """The job's script leaves it first of all, and the bookkeeping takes it away."""
    return folder / "logs" / f".starting-{job_id}"
