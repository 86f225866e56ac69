"""What the waiting job does once it starts: `python -m shardwise.commands.wait_job FOLDER`."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from shardwise.commands.chain import why_it_will_not_finish
from shardwise.commands.chain.waiting import Evaluation, Wait
from shardwise.commands.evaluate import Queued, evaluate
from shardwise.commands.queueing import queue_jobs
from shardwise.commands.status import run_status
from shardwise.commands.submit import submit
from shardwise.errors import RunError, UserError
from shardwise.launchers.slurm.client import QueueFullError, patiently
from shardwise.launchers.slurm.jobs import read_job
from shardwise.launchers.slurm.queue import check_not_queued, starting_mark
from shardwise.run.folder import RunFolder
from shardwise.run.lifecycle import Reason, Verdict
from shardwise.run.lock import slurm_attempt
from shardwise.run.log import log_to_stdout
from shardwise.run.record import held_record

log = logging.getLogger("shardwise.job")


def main(path: str) -> int:
    log_to_stdout()
    folder, wait = RunFolder(Path(path)), Wait.read(Path(path))
    starting_mark(folder.path, str(slurm_attempt()[0])).unlink(missing_ok=True)
    try:
        patiently(lambda: patiently(lambda: _try_once(folder, wait), QueueFullError))
    except (UserError, RunError) as error:
        log.error(str(error))
        if not wait.evaluation:
            with suppress(UserError), held_record(folder) as record:
                record.ended(Verdict("failed", Reason.ERROR, str(error)))
        return 1
    return 0


def _try_once(folder: RunFolder, wait: Wait) -> None:
    try:
        if not (wait.evaluation or _still_waits(folder)):
            log.info("Another job or command has the run, so this one leaves it alone.")
        elif folder.stop_request():
            with held_record(folder) as record:
                record.ended(Verdict("stopped", Reason.REQUEST))
        else:
            _go_on(folder, wait)
    except UserError:
        read_job(str(slurm_attempt()[0]), wait.asked.cluster.slurm_cluster)  # raises if a silent SLURM is the cause
        raise


def _still_waits(folder: RunFolder) -> bool:
    state = folder.state()
    if state.job_id == slurm_attempt()[0]:
        return True
    with suppress(UserError):  # this job was submitted by hand, or its answer was lost
        check_not_queued(folder)
        return state.after is not None
    return False


def _go_on(folder: RunFolder, wait: Wait) -> None:
    awaited = run_status(RunFolder.existing(wait.run, or_script=True))
    if awaited.state in ("queued", "running"):
        wait.queue(folder.path, awaited)
        log.info("%s has not finished yet, so another job waits for it.", wait.run)
        return
    if awaited.state != "finished":
        raise RunError(f"{why_it_will_not_finish(awaited)} Submit that run again, and then this one.")
    log.info("%s has finished.", wait.run)
    if wait.evaluation:
        _evaluate(wait.evaluation)
        return
    with held_record(folder) as record:
        record.waits_for(None)
    if folder.script():
        queue_jobs(wait.asked, folder, [folder.launch / "job.sbatch"])
    else:
        submit(wait.asked)
    log.info("Submitted job %s.", folder.state().job_id)


def _evaluate(asked: Evaluation) -> None:
    os.chdir(asked.cwd)
    result = evaluate(
        asked.target, asked.overrides, step=asked.step, best=asked.best, submit=True, config_dirs=asked.config_dirs
    )
    if isinstance(result, Queued):
        log.info("Submitted job %s. Its log is in %s", result.job_id, result.folder / "logs")
    else:
        log.info("The run has these scores already.")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
