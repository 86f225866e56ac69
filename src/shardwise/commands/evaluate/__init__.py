"""Scoring a run or a model on held-out data, here or as a SLURM job."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwise.commands.chain import run_to_wait_for
from shardwise.commands.chain.waiting import Evaluation
from shardwise.commands.evaluate.after import queue_behind
from shardwise.commands.evaluate.target import order_for
from shardwise.commands.queueing import slurm_name
from shardwise.config.groups import SearchPath
from shardwise.config.recipes import ConfigDirs
from shardwise.errors import Interrupted, RunError, UserError, first_line
from shardwise.evaluation.order import Order
from shardwise.evaluation.scores import Comparison, read_comparison
from shardwise.files import write_atomically
from shardwise.launchers.ending import launch_facts
from shardwise.launchers.local import caught_signals
from shardwise.launchers.once import Here
from shardwise.launchers.program import Program
from shardwise.launchers.slurm.batch_scripts import held_once
from shardwise.launchers.slurm.client import SlurmError
from shardwise.launchers.slurm.jobs import Job, cancel_command
from shardwise.launchers.slurm.queue import live_job
from shardwise.launchers.slurm.sbatch import finish_submissions
from shardwise.report import write_report
from shardwise.run.folder import RunFolder
from shardwise.run.lifecycle import FINISHED, judge
from shardwise.run.lock import RunLock

log = logging.getLogger(__name__)

_MODULE = "shardwise.worker.evaluate"
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Queued:
    job_id: str
    folder: Path


def evaluate(
    target: str,
    overrides: Sequence[str] = (),
    *,
    step: int | None = None,
    best: bool = False,
    submit: bool = False,
    config_dirs: ConfigDirs = (),
    after: Path | None = None,
) -> Comparison | Queued:
    """What an earlier evaluation has done is not done again. `after` implies `submit`."""
    search, submit = SearchPath.of(config_dirs), submit or after is not None
    if awaited := run_to_wait_for(after):
        asked = Evaluation(
            target=target, overrides=list(overrides), step=step, best=best, config_dirs=search.config_dirs
        )
        return Queued(*queue_behind(awaited, asked))
    with order_for(target, overrides, step, best, submit, search) as (config, order):
        if job := _job_in_queue(order):
            if not submit:
                command = cancel_command(job.id, job.cluster)
                raise UserError(f"SLURM job {job.id} is scoring this. Wait for it, or `{command}` and repeat.")
            return Queued(job.id, order.folder)
        order.folder.mkdir(parents=True, exist_ok=True)
        if order.tuned and order.tuned.step and not order.is_done:
            order.pin()
    with RunLock(order.folder).held():
        if order.is_done:
            comparison = order.conclude()
            write_report(RunFolder.of(config))
            return comparison
        order.write()
        write_atomically(order.folder / "config.yaml", config.to_yaml())
        program = Program(config, order.folder, _MODULE)
        if not submit:
            return _run_here(program)
        with held_once(program) as job_id:
            order.job_id, order.job_name = job_id, slurm_name(config, job_id)
            order.slurm_cluster = config.cluster.slurm_cluster
            order.write()
        return Queued(job_id, order.folder)


def _job_in_queue(order: Order) -> Job | None:
    try:
        earlier = Order.read(order.folder)
    except (OSError, ValueError):
        return None
    finish_submissions(order.folder / "launch", lambda: [earlier.job_id])
    if not shutil.which("squeue"):
        return None
    try:
        return live_job(order.folder, earlier.job_id, earlier.job_name, earlier.slurm_cluster)
    except SlurmError as silence:
        if order.is_done:
            return None
        raise UserError(
            f"SLURM job {earlier.job_id} may still be scoring this, and SLURM cannot be asked "
            f"({first_line(silence)}). Try again later."
        ) from None


def _run_here(program: Program) -> Comparison:
    with caught_signals() as signals:
        started, has_ended = Here(program, None), False
        try:
            while not (has_ended or signals):
                time.sleep(_POLL_SECONDS)
                has_ended = bool(started.ending())
                for message in started.messages.new():
                    log.log(message.level, message.text)
        finally:
            started.stop()
    verdict = judge(launch_facts(program.folder, started.log))
    if verdict == FINISHED and (comparison := read_comparison(program.folder)):
        return comparison
    goes_on = "The same command resumes from the answers so far."
    if signals:
        raise Interrupted(f"Stopped. {goes_on}", signals[0])
    raise RunError(f"{verdict.message or 'The evaluation was stopped.'}\n{goes_on} The whole log is {started.log}")
