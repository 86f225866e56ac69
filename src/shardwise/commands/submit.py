"""Training under SLURM."""

import logging
from contextlib import ExitStack
from pathlib import Path

from pydantic import Field

from shardwise.commands.inputs import find_run
from shardwise.commands.pipeline import Pipeline, PreparedRun
from shardwise.commands.provenance import new_submission
from shardwise.commands.status import RunStatus, run_status
from shardwise.commands.write import record_finished, write_run
from shardwise.config import Config
from shardwise.data.prepare import is_prepared, source_bytes
from shardwise.data.sources import hub_sets
from shardwise.data.sources.request import requests
from shardwise.hardware.target import with_target
from shardwise.launchers.slurm.batch_scripts import job_options, write_job, write_tokenise_job
from shardwise.launchers.slurm.client import SlurmError
from shardwise.launchers.slurm.jobs import read_jobs
from shardwise.launchers.slurm.options import Options, directives, tokenise_options
from shardwise.launchers.slurm.partitions import all_nodes, on_cluster
from shardwise.launchers.slurm.queue import check_not_queued
from shardwise.launchers.slurm.sbatch import check_accepted, held_job
from shardwise.run.folder import RunFolder
from shardwise.run.record import held_record
from shardwise.run.submission import read_submission
from shardwise.units import format_bytes

log = logging.getLogger(__name__)


class Submitted(RunStatus):
    scripts: list[Path] = Field([])  # for `sbatch`, each after the one before; none when the run was finished already


def submit(config: Config, *, dry_run: bool = False, fresh: bool = False) -> Submitted:
    """Returns once the job is queued; its id is `job_id`."""
    config, pipeline = find_run(config), Pipeline(dry_run=dry_run, fresh=fresh)
    folder = RunFolder.of(config)
    check_not_queued(folder)
    pipeline.check_folder(config)
    config = on_cluster(config)
    ask_slurm(config, job_options(with_target(config)), dry_run)  # before anything slow

    # Such a run is planned for full examples. The tokenising job plans again, and completes the folder.
    if is_large := (fresh or not _has_tokens_once(folder)) and _too_large_for_here(config):
        size = format_bytes(source_bytes(config))
        log.info("%s of data is above cluster.login_data_mib, so a CPU job tokenises it.", size)
        ask_slurm(config, tokenise_options(config), dry_run, extra=[])
    run, scripts = pipeline.prepare(config, tokenise=not is_large), []
    check_not_queued(folder)  # again, since preparing may have taken minutes

    if run.finished:
        log.info("Nothing to do: the run is finished. To train longer, raise train.steps and name its run.dir.")
        if not dry_run:
            record_finished(run)
    elif is_large and run.preview:
        log.info(
            "This leaves %s as it is, and would move it aside. For the scripts, name another run.dir.", folder.path
        )
    elif is_large:
        training = write_for_slurm(run)
        scripts = [write_tokenise_job(config, folder.path), training]
    else:
        run.announce()
        scripts = [write_for_slurm(run)]

    if scripts and not dry_run:
        queue_jobs(config, folder, scripts)
    return Submitted(**dict(run_status(folder)), scripts=scripts)


def ask_slurm(config: Config, options: Options, dry_run: bool, extra: list[str] | None = None) -> None:
    """Whether it would take such a job. A dry run may be meant for another cluster, so it only warns."""
    lines = directives(RunFolder.of(config).path, options, config.cluster.sbatch if extra is None else extra)
    try:
        if all_nodes() or not dry_run:
            check_accepted(with_target(config), lines)
    except SlurmError as refusal:
        if not dry_run:
            raise
        log.warning(str(refusal))


def write_for_slurm(run: PreparedRun) -> Path:
    with write_run(run):
        write_job(run.config, run.written_to.path, run.job_options)
        new_submission(run.pinned).write(run.written_to)
        return run.starter("job.sbatch")


def record_job(folder: RunFolder, job_id: str, job_name: str | None, tokenise_job: str | None = None) -> None:
    with held_record(folder) as record:
        if submission := read_submission(folder):
            submission.model_copy(update={"job_name": job_name, "tokenise_job": tokenise_job}).write(folder)
        record.queued(job_id)


def slurm_name(job_id: str) -> str | None:
    """The name that the job ended up with: the user's options and the site may both change it."""
    return next((job.name for job in read_jobs([job_id]).values()), None)


def queue_jobs(config: Config, folder: RunFolder, scripts: list[Path]) -> None:
    config, first, waits = with_target(config), None, []
    with ExitStack() as held:
        if len(scripts) > 1:
            first = held.enter_context(held_job(config.replace({"cluster.sbatch": []}), scripts[0]))
            waits = [f"--dependency=afterok:{first}", "--kill-on-invalid-dep=yes"]
            log.info("Job %s tokenises the data first.", first)
        job_id = held.enter_context(held_job(config, scripts[-1], *waits))
        record_job(folder, job_id, slurm_name(job_id), first)


def _has_tokens_once(folder: RunFolder) -> bool:
    """A run that has been prepared is checked against its tokens here, where a refusal costs no wait."""
    return folder.exists() and "data" in folder.state().fingerprints


def _too_large_for_here(config: Config) -> bool:
    for request in requests(config.data):
        if request.on_hub and not hub_sets.downloaded(request):
            hub_sets.download(request)
    return source_bytes(config) > config.cluster.login_data_mib * 2**20 and not is_prepared(config)
