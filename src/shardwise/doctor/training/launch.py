"""Writes the check's folder, and starts its driver here or as a job."""

import json
import logging
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from shardwise.config import Config, compose
from shardwise.data.store import TokenSequence, write_store
from shardwise.doctor.measure import CONNECT_SECONDS, make_folder, new_folder
from shardwise.doctor.training import sample
from shardwise.doctor.training.cases import cases, obstacle
from shardwise.doctor.training.outcomes import CheckFolder, Outcome
from shardwise.files import write_atomically
from shardwise.hardware.target import with_target
from shardwise.launchers.local import ProcessTree
from shardwise.launchers.program import Program
from shardwise.launchers.scripts import write_launch_files
from shardwise.launchers.slurm import jobs, queue
from shardwise.launchers.slurm.batch_scripts import submit_once
from shardwise.launchers.slurm.client import SlurmError
from shardwise.launchers.slurm.partitions import on_cluster

log = logging.getLogger(__name__)

_RANK, _DRIVER = "shardwise.doctor.training.rank", "shardwise.doctor.training.driver"
_HANG_MINUTES = 1.5
_JOB_MINUTES = 30
_QUEUE_SECONDS = 5  # between two questions to SLURM
_ENV = {
    "SHARDWISE_CONNECT_SECONDS": CONNECT_SECONDS,
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "5",  # after a crash, no other rank has anything to save
    # NVIDIA's containers turn TF32 on, whose rounding is beyond the limits for fp32.
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
    "NVIDIA_TF32_OVERRIDE": "0",
}


def check_config(asked: Config, is_local: bool) -> Config:
    """Of the user's settings, those that say where to run and which cases."""
    config = compose().model_copy(update={"cluster": asked.cluster, "hardware": asked.hardware})
    config = with_target(config if is_local else on_cluster(config))
    if config.hardware.is_cpu and asked.cluster.devices == "auto":
        config = config.replace({"cluster.devices": 2 if config.cluster.nodes == 1 else 1})
    has_limit = "hang_minutes" in asked.monitor.model_fields_set and asked.monitor.hang_minutes
    changes = {
        "run.dir": str(new_folder(asked)),
        "strategy.name": asked.strategy.name,
        "offload.path": asked.offload.path,
        "compute.compile": not config.hardware.is_cpu if asked.compute.compile == "auto" else asked.compute.compile,
        "monitor.hang_minutes": asked.monitor.hang_minutes if has_limit else _HANG_MINUTES,
        "cluster.env": _ENV | config.cluster.env,
        "cluster.time": config.cluster.time or str(_JOB_MINUTES),
    }
    return config.replace(sample.settings(config.world_size) | changes)


def write_folder(config: Config) -> CheckFolder:
    """All but the model's weights, which need torch."""
    folder = CheckFolder(Path(str(config.run.dir)))
    make_folder(folder.path / "logs")
    write_atomically(folder.path / "config.yaml", config.to_yaml())
    for name, architecture in sample.architectures(config.world_size).items():
        make_folder(folder.path / "models" / name)
        (folder.path / "models" / name / "config.json").write_text(json.dumps(architecture))
    for name, rows in (("train", sample.training_rows(config)), ("eval", sample.held_out_rows(config))):
        examples = ([TokenSequence(np.array(row["input_ids"]), np.array(row["labels"]))] for row in rows)
        write_store(folder.tokens / name, examples)
    for case in cases(config):
        make_folder(folder.of(case))
        if reason := obstacle(case, config):
            folder.write(Outcome(not_run=reason), case)
    return folder


class LocalDriver:
    def __init__(self, folder: CheckFolder) -> None:
        self.log = folder.path / "logs" / "driver.log"
        write_launch_files(Program(folder.config(), folder.path, _RANK))
        self._processes = ProcessTree([sys.executable, "-P", "-m", _DRIVER, str(folder.path)], self.log, {})

    def ending(self) -> str | None:
        """None while it runs."""
        code = self._processes.root.poll()
        return None if code is None else f"the driver ended with status {code}"

    def stop(self) -> None:
        self._processes.root.terminate()  # it ends the ranks itself
        self._processes.root.wait()


class JobDriver:
    def __init__(self, folder: CheckFolder) -> None:
        config = folder.config()
        self._id = submit_once(Program(config, folder.path, _RANK), _DRIVER)
        self.log, self._next_question = queue.job_log(folder.path, self._id), 0.0
        log.info("Submitted job %s to train on %d devices. Ctrl-C cancels it.", self._id, config.world_size)

    def ending(self) -> str | None:
        """None while it waits or runs, or SLURM does not answer."""
        if time.monotonic() < self._next_question:
            return None
        self._next_question = time.monotonic() + _QUEUE_SECONDS
        with suppress(SlurmError):
            job = jobs.read_jobs([self._id]).get(self._id)
            if not job or job.has_ended:
                return f"job {self._id} ended" + (f" as {job.state}" if job else "")
            if job.is_waiting and job.reason:
                log.info("The job waits in the queue: %s.", job.reason)
        return None

    def stop(self) -> None:
        try:
            jobs.cancel(self._id)
        except SlurmError as error:
            log.warning("Job %s may still be there, so run `scancel %s`: %s", self._id, self._id, error)
