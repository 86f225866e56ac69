"""The small job that waits in SLURM's queue for a rung's trials, and then submits the best of them again."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from shardwise.commands.queueing import slurm_name
from shardwise.config import Config
from shardwise.config.sweep import Sweep, Trial
from shardwise.files import write_atomically
from shardwise.launchers.scripts import launch_folder, render
from shardwise.launchers.slurm.client import NoAnswerError, QueueFullError, SlurmError, patiently
from shardwise.launchers.slurm.jobs import cancel
from shardwise.launchers.slurm.options import cpu_directives, cpu_options
from shardwise.launchers.slurm.queue import is_this_job, live_job
from shardwise.launchers.slurm.sbatch import held_job

log = logging.getLogger(__name__)

_NAME = "halving.json"


class _Stored(BaseModel):
    """The sweep as it was submitted, since its recipe may be edited while it runs."""

    trials: list[tuple[dict[str, str], dict[str, Any]]]  # each one's overrides and config
    parallel: int | None
    halving: int | None
    job_id: str
    job_name: str | None = None


def submit_next_rung(spec: Sweep, after: Collection[str]) -> None:
    """`after` has the ids of the trials' jobs."""
    config = spec.trials[0].config
    lines = cpu_directives(config, spec.dir, cpu_options(config), "halving-%j.log")
    script = render("halving.sbatch", launch_folder(spec.dir), config=config, folder=spec.dir, options=lines)
    arrays = sorted({job_id.partition("_")[0] for job_id in after})
    trials = [(trial.overrides, trial.config.model_dump(mode="json")) for trial in spec.trials]

    def submit() -> str:
        with held_job(config, script, f"--dependency=afterany:{':'.join(arrays)}") as job_id:
            job = {"job_id": job_id, "job_name": slurm_name(config, job_id)}
            stored = _Stored(trials=trials, parallel=spec.parallel, halving=spec.halving, **job)
            write_atomically(spec.dir / "launch" / _NAME, stored.model_dump_json())
        return job_id

    job_id = patiently(submit, QueueFullError)  # a trial that is ending may hold the free place
    log.info("Job %s waits for them, and then submits any that are to train further.", job_id)


def submitted_sweep(folder: Path) -> Sweep:
    stored = _read(folder)
    trials = [Trial(overrides, Config.model_validate(config)) for overrides, config in stored.trials]
    return Sweep(folder, trials, stored.parallel, stored.halving)


def next_rung_job(folder: Path) -> str | None:
    with suppress(OSError, ValueError):
        return _read(folder).job_id
    return None


def cancel_next_rung(folder: Path) -> bool:
    """Returns whether there was such a job, other than this process's own. A silence does not mean that it is gone."""
    try:
        stored = _read(folder)
        cluster = stored.trials[0][1]["cluster"].get("slurm_cluster")
        job = patiently(lambda: live_job(folder, stored.job_id, stored.job_name, cluster))
        if job and not is_this_job(job):
            patiently(lambda: cancel(job.id, cluster=cluster))
            return True
    except NoAnswerError:
        raise
    except (OSError, ValueError, SlurmError):
        pass
    return False


def _read(folder: Path) -> _Stored:
    return _Stored.model_validate_json((folder / "launch" / _NAME).read_bytes())
