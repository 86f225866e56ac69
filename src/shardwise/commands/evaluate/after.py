"""`evaluate --after RUN`: the evaluation is checked now, and a small job submits it when that run has finished."""

import hashlib
from contextlib import suppress
from pathlib import Path

from shardwise.commands.chain.waiting import Evaluation, Wait, ask_about_waiting
from shardwise.commands.evaluate.target import config_after
from shardwise.commands.queueing import ask_slurm
from shardwise.commands.status import RunStatus
from shardwise.config.groups import SearchPath
from shardwise.launchers.slurm.options import training_options
from shardwise.launchers.slurm.queue import live_job
from shardwise.launchers.slurm.sbatch import finish_submissions
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock


def queue_behind(awaited: RunStatus, asked: Evaluation) -> tuple[str, Path]:
    """Returns the waiting job's id and its folder. The same command, given again, finds the same job."""
    search = SearchPath(asked.config_dirs)
    config = config_after(asked.target, asked.overrides, asked.step, asked.best, search, awaited.dir)
    ask_slurm(config, training_options(config), dry_run=False)
    ask_about_waiting(config, dry_run=False)

    name = hashlib.sha256(asked.model_dump_json().encode()).hexdigest()[:8]
    folder = RunFolder(awaited.dir).evaluations / f"after-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    with RunLock(folder).held():
        with suppress(FileNotFoundError):
            earlier = Wait.read(folder)
            finish_submissions(folder / "launch", lambda: [earlier.job_id])
            if job := live_job(folder, earlier.job_id, earlier.job_name, earlier.asked.cluster.slurm_cluster):
                return job.id, folder
        wait = Wait.of(awaited, config, asked)
        wait.write(folder)
        wait.queue(folder, awaited)
    return str(wait.job_id), folder
