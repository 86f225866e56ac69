"""Running a user's own script, here or under SLURM. It goes the way of a run, with no inputs to read and no plan."""

import codecs
import hashlib
import json
import logging
import os
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shardwise.commands.chain import run_to_wait_for
from shardwise.commands.chain.waiting import Wait, ask_about_waiting
from shardwise.commands.launch.program import Script, precision_options, resolve_auto
from shardwise.commands.launch.settings import heeded_settings
from shardwise.commands.pipeline import unrunnable
from shardwise.commands.preflight import check_devices, check_for_a_script
from shardwise.commands.preview import preview_folder, write_starter
from shardwise.commands.provenance import new_submission
from shardwise.commands.queueing import ask_slurm, queue_jobs
from shardwise.commands.status import RunStatus, run_status
from shardwise.commands.train import follow
from shardwise.config import Config
from shardwise.config.text import dump_yaml, nest
from shardwise.errors import UserError
from shardwise.files import digest, write_atomically
from shardwise.launchers.local import LocalLaunch
from shardwise.launchers.scripts import write_launch_files
from shardwise.launchers.slurm.allocation import allocation_command, use_allocation
from shardwise.launchers.slurm.batch_scripts import job_options, write_job
from shardwise.launchers.slurm.options import Options
from shardwise.launchers.slurm.partitions import on_cluster
from shardwise.launchers.slurm.queue import check_not_queued
from shardwise.run.folder import RunFolder
from shardwise.run.lock import RunLock
from shardwise.run.record import Record, held_record
from shardwise.run.state import RunState, UserScript

log = logging.getLogger(__name__)

# What a script can see of its settings. A finished one runs again when any of these has changed.
_VISIBLE = (
    *("strategy.", "offload.", "compute.", "parallel.", "hardware.name"),
    *("cluster.nodes", "cluster.devices", "cluster.env", "cluster.setup", "cluster.container"),
)


@dataclass(frozen=True)
class PreparedScript:
    script: UserScript
    config: Config  # with its hardware, devices and strategy chosen
    fingerprints: dict[str, str]
    submit: bool
    fresh: bool
    finished: bool  # there is nothing left to do
    preview: RunFolder | None  # where a dry run writes, if the folder has been used

    @classmethod
    def of(cls, script: UserScript, asked: Config, *, submit: bool, dry_run: bool, fresh: bool) -> Self:
        """Checks everything, and writes nothing."""
        folder = RunFolder.of(asked)
        earlier = _check_folder(folder, script, fresh)
        placed = on_cluster(asked) if submit else use_allocation(asked, dry_run)
        with unrunnable():
            check_devices(placed, only_warn=dry_run)
            config = resolve_auto(placed)
            check_for_a_script(config, starts_here=not (submit or dry_run or allocation_command(config, folder)))
        visible = {key: value for key, value in heeded_settings(config.settings()).items() if key.startswith(_VISIBLE)}
        command = json.dumps([script.arguments, visible], sort_keys=True).encode()
        fingerprints = {"script": digest([Path(script.path)]), "command": hashlib.sha256(command).hexdigest()[:16]}
        finished = earlier.state == "finished" and earlier.fingerprints == fingerprints
        is_used = folder.exists() and (fresh or earlier.state != "created")
        preview = preview_folder(config, fresh, script) if dry_run and is_used else None
        return cls(script, config, fingerprints, submit, fresh, finished, preview)

    @property
    def folder(self) -> RunFolder:
        return RunFolder.of(self.config)

    @property
    def job_options(self) -> Options:
        once: Options = {} if self.config.cluster.max_requeues else {"requeue": None, "no-requeue": True}
        return {**job_options(self.config), **once}

    @property
    def by_hand(self) -> str:
        """What a user would type for the same on one node."""
        launcher = ["accelerate", "launch", "--config_file", str(self.folder.launch / "accelerate.yaml")]
        return shlex.join([*launcher, *precision_options(self.config), self.script.path, *self.script.arguments])

    def program(self, record: Record) -> Script:
        return Script(self.config, record.folder.path, script=self.script, record=record)

    def write(self) -> Path:
        """Writes the run folder, and returns the shell script that starts it."""
        folder = self.preview or self.folder
        if self.preview:
            log.info("This leaves %s as it is. The files are in %s.", self.folder.path, folder.path)
        elif self.fresh and folder.exists():
            folder.move_aside()
        folder.create()
        with held_record(folder) as record:
            launches = folder.state().launches if folder.exists() else []
            record.prepared(RunState(user_script=self.script, fingerprints=self.fingerprints, launches=launches))
            settings = nest(heeded_settings(self.config.settings()))
            write_atomically(folder.config_file, dump_yaml(settings))
            write_launch_files(self.program(record))
            folder.stop_file.unlink(missing_ok=True)
            starter = folder.launch / "run.sh"
            if self.submit:
                new_submission(self.config, [Path(self.script.path)]).write(folder)
                starter = write_job(self.config, folder.path, self.job_options)
        return write_starter(self.preview, starter, self.folder, self.fresh) if self.preview else starter


def launch(
    script: UserScript,
    config: Config,
    *,
    submit: bool = False,
    dry_run: bool = False,
    fresh: bool = False,
    after: str | Path | None = None,
) -> RunStatus:
    """Returns when the script has ended; with `submit`, which `after` needs, when it is queued."""
    awaited = run_to_wait_for(after, RunFolder.of(config))
    check_not_queued(RunFolder.of(config))
    run = PreparedScript.of(script, config, submit=submit, dry_run=dry_run, fresh=fresh)
    config, folder = run.config, run.folder
    if run.finished and not awaited:  # or what it reads may be about to change
        log.info("Nothing to do: this command has finished, and the script is unchanged. --fresh runs it again.")
        return run_status(folder)
    if submit:
        ask_slurm(config, run.job_options, dry_run)
    if awaited:
        ask_about_waiting(config, dry_run)
    if awaited and run.preview:
        log.info("This leaves %s as it is. For the scripts, name another run.dir.", folder.path)
        return run_status(folder)
    starter = run.write()
    devices = f"{config.cluster.nodes} x {config.cluster.devices} {config.hardware.name}"
    log.info("strategy=%s offload=%s on %s, in %s", config.strategy.name, config.offload.name, devices, folder.path)
    if awaited:
        with held_record(folder) as record:
            record.waits_for(awaited.dir)
        starter = (wait := Wait.of(awaited, config)).write(folder.path)
        if not dry_run:
            wait.queue(folder.path, awaited)
    elif submit and not dry_run:
        queue_jobs(config, folder, [starter])
    elif not dry_run:
        with held_record(folder) as record:
            follow(run.program(record), record, _Echo())
    return run_status(folder).model_copy(update={"script": starter, "by_hand": run.by_hand})


def _check_folder(folder: RunFolder, script: UserScript, fresh: bool) -> RunState:
    """Returns the state of the script that was launched there before; an empty one if there is none to keep."""
    if not os.path.lexists(folder.path):
        return RunState()
    if fresh and folder.exists():
        folder.check_movable([Path(script.path)])
    folder.check_usable([Path(script.path)])
    RunLock(folder.path).check_free()
    if fresh or not folder.exists():
        return RunState()
    if not (state := folder.state()).user_script:
        raise UserError(f"run.dir={folder.path} holds a run of `shardwise train`. Choose another folder for a script.")
    return state


class _Echo:
    """Prints what the script adds to the log, progress bars too."""

    def __init__(self) -> None:
        self._position, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, launch: LocalLaunch) -> None:
        with suppress(OSError), launch.log.open("rb") as file:  # a closed terminal or pipe is no reason to end it
            file.seek(max(self._position, launch.log_offset))
            text, self._position = self._decoder.decode(file.read()), file.tell()
            sys.stdout.write(text)
            sys.stdout.flush()
