"""Training under SLURM."""

import logging
from pathlib import Path

from pydantic import Field

from shardwise.commands.chain import run_to_wait_for, starts_from_awaited, with_stand_in_model
from shardwise.commands.chain.waiting import Wait, ask_about_waiting
from shardwise.commands.inputs import find_run
from shardwise.commands.pipeline import Pipeline, PreparedRun
from shardwise.commands.queueing import ask_slurm, queue_jobs, write_for_slurm
from shardwise.commands.shards import write_shards_job
from shardwise.commands.status import RunStatus, run_status
from shardwise.commands.write import record_finished, write_waiting_run
from shardwise.config import Config
from shardwise.data.prepare import download_sources, is_prepared, source_bytes
from shardwise.data.sources.request import requests
from shardwise.errors import UserError
from shardwise.hardware.target import with_target
from shardwise.launchers.slurm.batch_scripts import job_options, write_tokenise_job
from shardwise.launchers.slurm.options import cpu_extra, tokenise_options
from shardwise.launchers.slurm.partitions import on_cluster
from shardwise.launchers.slurm.queue import check_not_queued
from shardwise.run.folder import RunFolder
from shardwise.units import format_bytes

log = logging.getLogger(__name__)


class Submitted(RunStatus):
    scripts: list[Path] = Field([])  # for `sbatch`, each after the one before; none when the run was finished already


def submit(config: Config, *, dry_run: bool = False, fresh: bool = False, after: str | Path | None = None) -> Submitted:
    """Returns once the job is queued; its id is `job_id`."""
    config, pipeline = find_run(config), Pipeline(dry_run=dry_run, fresh=fresh)
    folder = RunFolder.of(config)
    awaited = run_to_wait_for(after, folder)
    check_not_queued(folder)
    begun = pipeline.check_folder(config)
    config = on_cluster(config)
    ask_slurm(config, job_options(with_target(config)), dry_run)  # before anything slow
    known = with_stand_in_model(config) if awaited else config
    if awaited:
        ask_about_waiting(config, dry_run)
    if begun and awaited and starts_from_awaited(config, awaited.dir):
        raise UserError(f"{folder.path} began from an earlier result of the run that it waits for. Add --fresh.")

    # Such a run is planned for full examples. The tokenising job plans again, and completes the folder.
    if is_large := (fresh or not _has_tokens_once(folder)) and _too_large_for_here(known):
        size = format_bytes(source_bytes(known))
        log.info("%s of data is above cluster.login_data_mib, so a CPU job tokenises it.", size)
        ask_slurm(config, tokenise_options(config), dry_run, cpu_extra(config))
        if not dry_run:
            download_sources(known)  # jobs are offline
        elif any(request.on_hub for request in requests(config.data)):
            log.warning("A dry run does not download large data sets, and the job that tokenises cannot.")
    run, scripts = pipeline.prepare(known, tokenise=not is_large), []
    check_not_queued(folder)  # again, since preparing may have taken minutes

    if run.finished:
        key = config.train.length_key
        log.info("Nothing to do: the run is finished. To train longer, raise %s and name its run.dir.", key)
        if not dry_run:
            record_finished(run)
    elif run.preview and (is_large or awaited):
        moves = ", and would move it aside" if fresh else ""
        log.info("This leaves %s as it is%s. For the scripts, name another run.dir.", folder.path, moves)
    elif awaited:
        return _submit_behind(awaited, config, run, dry_run)
    elif is_large:
        training = write_for_slurm(run)
        scripts = [
            *filter(None, [write_shards_job(config, folder.path)]),
            write_tokenise_job(config, folder.path),
            training,
        ]
    else:
        run.announce()
        scripts = [write_for_slurm(run)]

    if scripts and not dry_run:
        queue_jobs(config, folder, scripts)
    return Submitted(**dict(run_status(folder)), scripts=scripts)


def _submit_behind(awaited: RunStatus, config: Config, run: PreparedRun, dry_run: bool) -> Submitted:
    if run.total_steps:
        run.announce()
    folder, wait = run.folder, Wait.of(awaited, config)
    write_waiting_run(config, run, awaited.dir)
    script = wait.write(folder.path)
    if not dry_run:
        wait.queue(folder.path, awaited)
    return Submitted(**dict(run_status(folder)), scripts=[script])


def _has_tokens_once(folder: RunFolder) -> bool:
    """A run that has been prepared is checked against its tokens here, where a refusal costs no wait."""
    return folder.exists() and "data" in folder.state().fingerprints


def _too_large_for_here(config: Config) -> bool:
    return source_bytes(config) > config.cluster.login_data_mib * 2**20 and not is_prepared(config)
