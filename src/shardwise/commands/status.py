"""Where a run stands. Asking changes nothing in its folder."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import Field, TypeAdapter

from shardwise.errors import UserError, first_line
from shardwise.evaluation.scores import Comparison, comparisons_of
from shardwise.launchers.ending import launch_facts, read_output
from shardwise.launchers.slurm.client import SlurmError
from shardwise.launchers.slurm.jobs import Job
from shardwise.launchers.slurm.queue import Jobs, job_log, job_of, starting_mark
from shardwise.launchers.slurm.sbatch import was_cut_short
from shardwise.report import publish_page
from shardwise.run.folder import RunFolder
from shardwise.run.launch_notes import LaunchNotes
from shardwise.run.lifecycle import FINISHED, Exit, Facts, JobFacts, Reason, judge
from shardwise.run.lock import Holder, RunLock
from shardwise.run.metrics import last_evaluation, last_lines, last_steps, seconds_left
from shardwise.run.record import apply_verdict
from shardwise.run.state import RunState, standing
from shardwise.run.submission import read_submission

log = logging.getLogger(__name__)

_SAMPLES = TypeAdapter(list[dict[str, str]])


class RunStatus(RunState):
    """`run.json`, brought up to date, and what the metrics and SLURM add."""

    dir: Path
    job: Job | None = None
    log: Path | None = None
    model_dir: Path | None = None
    checkpoint_step: int | None = None
    loss: float | None = None
    eval_loss: float | None = None
    best_dir: Path | None = None
    best_score: float | None = None
    select: str | None = None  # the field that `best_score` is of
    comparisons: list[Comparison] = Field([], exclude=True)  # of the best and the last model, once it has finished
    tokens_per_s: float | None = None
    seconds_left: float | None = None
    script: Path | None = Field(None, exclude=True)  # what starts the run, after `train` with `dry_run`
    by_hand: str | None = Field(None, exclude=True)  # after `launch`: the `accelerate launch` that it stands for
    samples: list[dict[str, str]] = Field([])

    @property
    def standing(self) -> str:
        return standing(self.state, self.cut_at)


def status(run: str | Path) -> RunStatus:
    return run_status(RunFolder.existing(run, or_script=True))


def run_status(folder: RunFolder, jobs: Jobs | None = None) -> RunStatus:
    """`jobs` is SLURM's answer, where the caller has asked about many runs at once."""
    # The lock and SLURM come before the state: a job that ends records that before it lets go.
    holder, job_id = RunLock(folder.path).holder(), folder.state().job_id
    job, ask_slurm = None, job_id is not None and (holder is None or holder.job_id == job_id)
    try:
        job = job_of(folder, job_id, jobs) if ask_slurm else None
        answered = True
    except SlurmError as error:
        answered, silence = False, first_line(error)
    result = RunStatus(**folder.state().model_dump(), dir=folder.path, job=job)
    if result.job_id != job_id:  # the run has passed to another job while SLURM was asked
        return run_status(folder, jobs)
    if job and job.reason == "JobHeldUser" and was_cut_short(folder.launch):
        log.warning("Job %s was left on hold by a submission that died. Submit %s again.", job_id, folder.path)
    result.log = max(folder.logs.glob("*.log"), key=lambda path: path.stat().st_mtime, default=None)
    if answered:
        _bring_up_to_date(result, folder, holder)
    elif result.state in ("queued", "running"):
        about = f"job {job_id}" if jobs is None else "its jobs"
        log.warning("SLURM cannot be asked about %s, so this may be out of date. %s", about, silence)
    if result.user_script:  # any model or metrics in the folder are its own
        return result
    result.checkpoint_step = folder.saved_step() or None
    if result.state == "finished" and folder.model.is_dir():
        result.model_dir = folder.model
    with suppress(OSError, ValueError):  # there is none, or it is not ours
        result.samples = _SAMPLES.validate_json(folder.samples_file.read_bytes())
    if best := folder.best.read():
        result.best_step, result.best_score, result.select = best.step, best.score, best.select
        result.best_dir = folder.best.path
    if result.state == "finished":
        newest = {each.step: each for each in reversed(comparisons_of(folder))}
        result.comparisons = [newest[step] for step in dict.fromkeys((result.best_step, result.step)) if step in newest]
    _add_metrics(result, folder)
    return result


def _bring_up_to_date(result: RunStatus, folder: RunFolder, holder: Holder | None) -> None:
    """Adds what run.json cannot know: that the job waits, has died, or only has its samples left to write."""
    job = result.job
    if result.state == "running" and judge(Facts(LaunchNotes.latest(folder.path).exits())) == FINISHED:
        apply_verdict(result, FINISHED, folder.saved_step())
    elif job and not job.has_ended:
        if result.state != "finished":
            between_attempts = result.state == "queued" and job.state == "COMPLETING"
            result.state, result.error = "queued" if job.is_waiting or between_attempts else "running", None
    elif result.state in ("queued", "running") and (job or not holder):
        apply_verdict(result, judge(_facts_after_the_end(folder, result, job)), folder.saved_step())


def _facts_after_the_end(folder: RunFolder, state: RunState, job: Job | None) -> Facts:
    submission = read_submission(folder)
    tokenise_job = submission.tokenise_job if submission and "tokens" not in state.inputs else None
    if tokenise_job and (tokenising := job_log(folder.path, tokenise_job)).exists():
        return Facts(output=read_output(tokenising))
    if state.job_id and (cause := _failure_to_begin(folder, state.job_id, job)):
        return Facts([Exit(reason=Reason.ERROR, error=cause, is_explained=True)])
    if not state.job_id:
        facts = Facts(LaunchNotes.latest(folder.path).exits(), is_script=bool(state.user_script))
    else:
        facts = launch_facts(folder.path, job_log(folder.path, state.job_id))
    if state.state == "queued":  # the notes are those of an attempt that has had its verdict
        never_started = JobFacts(str(state.job_id), "CANCELLED", is_over=True)
        facts = replace(facts, exits=(), job=never_started)
    return replace(facts, job=JobFacts(job.id, job.state, job.reason, is_over=True)) if job else facts


def _failure_to_begin(folder: RunFolder, job_id: str, job: Job | None) -> str | None:
    """Of a job that SLURM started, and that did not get as far as its bookkeeping."""
    path, state = job_log(folder.path, job_id), job.state if job else None
    if state == "FAILED" and not path.exists():
        return f"Job {job_id} failed without writing a log, as it does where its first node cannot write to run.dir."
    if state == "CANCELLED" or not starting_mark(folder.path, job_id).exists():
        return None
    words = read_output(path).cause or "it left no words"
    return f"The job ended before its Python had started: {words}\nCheck cluster.python and cluster.setup."


def _add_metrics(result: RunStatus, folder: RunFolder) -> None:
    if steps := last_steps(folder.metrics_file):
        result.loss, result.tokens_per_s = steps[-1]["loss"], steps[-1]["tokens_per_s"]
        result.seconds_left = seconds_left(steps, result.total_steps)
        if result.state in ("running", "failed"):
            result.step = last_lines(folder.metrics_file, 1)[0]["step"]  # which may have been skipped
    if evaluation := last_evaluation(folder.metrics_file):
        result.eval_loss = evaluation["eval_loss"]


def report_run(run: str | Path, output: Path | None = None) -> Path:
    """The run may be going on, or have failed."""
    folder = RunFolder.existing(run)
    status = run_status(folder)
    if not last_steps(folder.metrics_file, 1):
        raise UserError(f"{folder.path} has no steps yet (state: {status.state}), so there is nothing to report.")
    from shardwise.report.run_page import run_page  # matplotlib takes a second

    return publish_page(run_page(folder, status), run, output)
