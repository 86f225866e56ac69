"""`evaluate --after RUN`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from shardwise.commands.chain import run_to_wait_for
from shardwise.commands.chain.waiting import Evaluation, Wait, ask_about_waiting
from shardwise.commands.evaluate import Queued, evaluate
from shardwise.commands.evaluate.target import foreseen_config
from shardwise.commands.queueing import ask_slurm
from shardwise.config.groups import SearchPath
from shardwise.config.recipes import ConfigDirs
from shardwise.evaluation.scores import Comparison
from shardwise.files import typed_path
from shardwise.launchers.slurm.jobs import read_job
from shardwise.launchers.slurm.options import training_options
from shardwise.launchers.slurm.sbatch import finish_submissions
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock


def evaluate_after(
    after: str | Path, target: str, overrides: Sequence[str], step: int | None, best: bool, config_dirs: ConfigDirs
) -> Comparison | Queued:
    folders = [typed_path(str(folder)) for folder in config_dirs]
    if not (awaited := run_to_wait_for(after)):
        return evaluate(target, overrides, step=step, best=best, submit=True, config_dirs=folders)
    config = foreseen_config(target, overrides, step, best, SearchPath.of(folders), after)
    ask_slurm(config, training_options(config), dry_run=False)
    ask_about_waiting(config, dry_run=False)

    asked = Evaluation(
        target=target, overrides=list(overrides), step=step, best=best, config_dirs=folders, cwd=Path.cwd()
    )
    name = hashlib.sha256(asked.model_dump_json().encode()).hexdigest()[:8]
    folder = RunFolder(awaited.dir).evaluations / f"after-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    with RunLock(folder).held():
        if not (job_id := _waiting_job(folder)):
            wait = Wait.of(awaited, config, asked)
            wait.write(folder)
            wait.queue(folder, awaited)
            job_id = str(wait.job_id)
    return Queued(job_id, folder)


def _waiting_job(folder: Path) -> str | None:
    """That of the same command, given earlier."""
    try:
        wait = Wait.read(folder)
    except FileNotFoundError:
        return None
    finish_submissions(folder / "launch", lambda: [wait.job_id])
    job = read_job(wait.job_id, wait.asked.cluster.slurm_cluster) if wait.job_id else None
    return job.id if job and not job.has_ended and job.name == wait.job_name else None
