"""Queues the small job that waits for a run. A dependency alone cannot tell a finished run from a stopped one."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from shardwise.commands.queueing import ask_slurm, queue_jobs, slurm_name
from shardwise.commands.status import RunStatus
from shardwise.config import Config
from shardwise.files import write_atomically
from shardwise.hardware.target import with_target
from shardwise.launchers.scripts import launch_folder, render
from shardwise.launchers.slurm.options import Options, cpu_directives, cpu_extra, cpu_options
from shardwise.launchers.slurm.sbatch import held_job
from shardwise.run.folder import RunFolder
from shardwise.run.submission import read_submission

_SCRIPT, _NAME = "after.sbatch", "after.json"
_LOOK_AGAIN = "now+5minutes"  # at a run that has no job to depend on


class Evaluation(BaseModel):
    """The arguments of `evaluate`, whose folder is named after weights that do not exist yet."""

    target: str
    overrides: list[str]
    step: int | None
    best: bool
    config_dirs: tuple[Path, ...]
    cwd: Path = Field(default_factory=Path.cwd)


class Wait(BaseModel):
    """`launch/after.json`, in the folder of the run or the evaluation that waits."""

    run: Path
    config: dict  # of what waits, on its cluster; a run has it in submission.json
    evaluation: Evaluation | None = None
    job_id: str | None = None  # that waits for an evaluation; a run has it in run.json
    job_name: str | None = None

    @classmethod
    def of(cls, awaited: RunStatus, config: Config, evaluation: Evaluation | None = None) -> Self:
        return cls(run=awaited.dir, config=config.model_dump(mode="json"), evaluation=evaluation)

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored, submission = json.loads((folder / "launch" / _NAME).read_bytes()), read_submission(RunFolder(folder))
        return cls.model_validate(stored | ({"config": submission.asked} if submission else {}))

    @property
    def asked(self) -> Config:
        return Config.model_validate(self.config)

    def write(self, folder: Path) -> Path:
        """Returns the script."""
        config, launch = self.asked, launch_folder(folder)
        self._save(folder)
        lines = cpu_directives(config, folder, _options(config))
        offline = not RunFolder(folder).script()  # which would inherit that
        return render(_SCRIPT, launch, config=config, folder=folder, options=lines, offline=offline)

    def queue(self, folder: Path, awaited: RunStatus) -> None:
        config, job, script = self.asked, awaited.job, folder / "launch" / _SCRIPT
        can_depend = job and not job.has_ended and job.cluster == config.cluster.slurm_cluster
        when = f"--dependency=afterany:{job.id}" if job and can_depend else f"--begin={_LOOK_AGAIN}"
        if not self.evaluation:
            queue_jobs(config, RunFolder(folder), [script], when)
            return
        with held_job(with_target(config), script, when) as self.job_id:
            self.job_name = slurm_name(config, self.job_id)
            self._save(folder)

    def _save(self, folder: Path) -> None:
        text = self.model_dump_json(indent=2, exclude=None if self.evaluation else {"config"})
        write_atomically(folder / "launch" / _NAME, text + "\n")


def ask_about_waiting(config: Config, dry_run: bool) -> None:
    ask_slurm(config, _options(config), dry_run, cpu_extra(config))


def _options(config: Config) -> Options:
    """It does all that `submit` does on a login node, which may include tokenising."""
    return cpu_options(config, cpus=2, gib=16, seconds=2 * 3600 if config.cluster.time else None)
