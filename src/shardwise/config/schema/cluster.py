"""Where a run executes."""

import re
import shlex
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from shardwise.config.schema.types import MOST_DEVICES_PER_NODE, Lines, Section, ShellLines, Variables, absolute
from shardwise.spec.slurm_options import IMAGE_OPTIONS, option_value

_SECRET = re.compile(r"(.*_)?(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)", re.IGNORECASE)
_TIME = re.compile(r"(?:(\d{1,12})-)?(\d{1,12}(?::\d{1,12}){0,2})", re.ASCII)


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be one line of text")
    return text


Word = Annotated[str, AfterValidator(_one_line)]


class Cluster(Section):
    name: str = Field("local", description="`local`, `slurm`, a shipped site, or your own profile's YAML file.")
    nodes: int = Field(1, ge=1, description="The number of machines.")
    devices: Literal["auto"] | Annotated[int, Field(gt=0, le=MOST_DEVICES_PER_NODE)] = Field(
        "auto", description="GPUs per node; processes, where there is no GPU."
    )
    slurm_cluster: Word | None = Field(None, description="SLURM's `-M`, where one login node serves several clusters.")
    partition: Word | None = Field(None, description="SLURM partition.")
    time: str | None = Field(None, description="Time limit of one job, such as 08:00:00.")
    account: Word | None = Field(None, description="SLURM account.")
    qos: Word | None = Field(None, description="SLURM quality of service.")
    sbatch: Lines = Field([], description="Extra `#SBATCH` options, such as `--exclusive`.")
    srun: Lines = Field([], description="Extra options for `srun`, such as `--container-image=my.sqsh`.")
    login_shell: bool = Field(False, description="Start batch scripts with `#!/bin/bash -l`.")
    python: Word | None = Field(
        None, description="The nodes' Python: a path, or a name on the PATH that `setup` leaves. Default: this one."
    )
    setup: ShellLines = Field([], description="Shell lines run on each node first, such as `module load cuda`.")
    env: Variables = Field({}, description="Environment variables for every rank.")
    hardware: str | None = Field(None, description="The sheet that `hardware=auto` means on this cluster.")
    gpu_option: Literal["gpus-per-node", "gres", "none"] = Field(
        "gpus-per-node", description="The `sbatch` option that asks for GPUs; `none` where whole nodes include them."
    )
    gpu_type: Word | None = Field(None, description="SLURM's name for the GPU. Default: found with `sinfo`.")
    cpus_per_device: int | None = Field(
        None, ge=1, le=2**16, description="CPU cores to ask for. Default: 8, or what the node has."
    )
    memory_per_device_gib: int | None = Field(
        None, ge=0, le=2**20, description="Host memory to ask for; 0 leaves it to SLURM. Default: from the plan."
    )
    host_suffix: Word = Field("", description="Added to the first node's name to reach it on the fast network.")
    container: str | None = Field(None, description="What runs the workers, such as `apptainer exec --nv my.sif`.")
    warn_seconds: int | None = Field(
        None,
        ge=1,
        le=65535,
        description="Save a checkpoint this long before the time limit. Default: from that limit and the plan.",
    )
    max_requeues: int = Field(20, ge=0, description="How often a job may be requeued to resume. For a script, 0.")
    max_queued: int | None = Field(
        None,
        ge=1,
        description="The site's limit on your waiting and running jobs. A larger sweep submits trials as others end.",
    )
    login_data_mib: float = Field(
        1024, ge=0, description="Data above this size is tokenised by a CPU job, not on the login node."
    )
    cpu_partition: Word | None = Field(None, description="The partition of CPU jobs. Default: `cluster.partition`.")
    cpu_sbatch: Lines = Field([], description="Extra `#SBATCH` options of CPU jobs, such as their own `--account`.")

    @property
    def srun_has_image(self) -> bool:
        """Then all of `run.sh` runs in it, `setup` included."""
        return option_value(self.srun, IMAGE_OPTIONS) is not None

    @property
    def has_image(self) -> bool:
        return bool(self.container) or self.srun_has_image

    @property
    def has_own_python(self) -> bool:
        """The workers' libraries are not those of this process."""
        return bool(self.python) or self.has_image

    @property
    def seconds(self) -> int | None:
        """The time limit. SLURM reads a lone number as minutes, but as hours after `days-`."""
        if not (match := _TIME.fullmatch(self.time or "")):
            return None
        days, parts = match[1], [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))

    @property
    def lead_seconds(self) -> int:
        """How long there is to save."""
        return self.warn_seconds or min(600, max(30, (self.seconds or 1800) // 6))

    @field_validator("time")
    @classmethod
    def _check_time(cls, time: str | None) -> str | None:
        if time is not None and not _TIME.fullmatch(time) and time.lower() not in ("infinite", "unlimited"):
            raise ValueError("write it as 08:00:00 (hours), 2-00:00:00 (days) or 90 (minutes)")
        return time

    @field_validator("slurm_cluster")
    @classmethod
    def _check_cluster(cls, name: str | None) -> str | None:
        if name is not None and (name == "all" or not re.fullmatch(r"\w[\w.-]*", name)):
            raise ValueError("name one cluster, as `sacctmgr list clusters` shows it")
        return name

    @field_validator("python")
    @classmethod
    def _check_python(cls, python: str | None) -> str | None:
        if python is not None and ("$" in python or (" " in python and not python.startswith(("/", "~", ".")))):
            raise ValueError("it is one program's name, never expanded; set PATH in cluster.setup, and write python3")
        return absolute(python) if python is not None and (not python or "/" in python) else python

    @field_validator("sbatch", "cpu_sbatch", "srun")
    @classmethod
    def _check_options(cls, lines: list[str], field: ValidationInfo) -> list[str]:
        command = "srun" if field.field_name == "srun" else "sbatch"
        options = [_one_line(line).removeprefix("#SBATCH").strip() for line in lines]
        for option in options:
            if not option.startswith("-") or not shlex.split(option):  # which refuses an unclosed quote
                raise ValueError(f"'{option}' is not an option of {command}; write it like --name=value")
        return options

    @field_validator("env")
    @classmethod
    def _check_variables(cls, variables: dict[str, str]) -> dict[str, str]:
        for name in variables:
            if not (name.isidentifier() and name.isascii()):
                raise ValueError(f"'{name}' is not a variable's name; use letters, digits and _")
            if _SECRET.fullmatch(name):
                raise ValueError(f"{name} would be written to the run folder; export it instead, and jobs inherit it")
        return variables
