"""Runs SLURM's commands."""

import os
import shutil
import subprocess
from collections.abc import Collection

from shardwise.errors import UserError

_TIMEOUT_SECONDS = 120

# These would filter or reformat what is parsed here.
_DISPLAY_VARIABLES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class SlurmError(UserError):
    """A command refused, or could not be run."""


def slurm(command: str, *arguments: str, stdin: str = "", without: Collection[str] = ()) -> str:
    """What the command printed. `without` names environment variables that it must not see."""
    if not shutil.which(command):
        raise SlurmError(
            f"This machine has no {command}. Submit from a SLURM login node, or run it here, without submitting. "
            "--dry-run writes the job's files anywhere."
        )
    env = {name: value for name, value in os.environ.items() if name not in without and _is_passed_on(name)}
    try:
        done = subprocess.run(
            [command, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            env=env,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command} did not answer in {_TIMEOUT_SECONDS} s. Try again later.") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or done.stdout.strip() or f"{command} ended with {done.returncode}.")
    return done.stdout


def _is_passed_on(name: str) -> bool:
    """A job submitted from inside another would inherit that one's CPU binding, memory and array index."""
    describes_this_job = "SLURM_JOB_ID" in os.environ and name.startswith(("SLURM_", "SLURMD_", "SRUN_"))
    return name in _CLIENT_VARIABLES or not (describes_this_job or name.startswith(_DISPLAY_VARIABLES))
