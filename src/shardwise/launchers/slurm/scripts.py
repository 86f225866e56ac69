"""Writes the batch scripts, from the templates in `slurm/`."""

from collections.abc import Sequence
from pathlib import Path

from shardwise.config import Config
from shardwise.launchers.files import render, rendered, write_launch_files, write_script
from shardwise.launchers.slurm.options import Options, directives, requeue_options, tokenise_options, training_options
from shardwise.launchers.slurm.sbatch import sbatch
from shardwise.plan.target import with_target

# How the bookkeeping answers job.sbatch, beside 0 and 1.
NOTHING_TO_DO, REQUEUE = 3, 75

_TASK_CPUS = '"${SLURM_CPUS_PER_TASK:-1}"'


def job_options(config: Config, host_gib: float = 0) -> Options:
    return {**training_options(config, host_gib), **requeue_options(config)}


def write_job(config: Config, folder: Path, options: Options) -> Path:
    """`folder` is the run's, or a dry run's own."""
    run = Path(str(config.run.dir))
    lines = directives(run, options, config.cluster.sbatch)
    values = {"config": config, "cpus": _TASK_CPUS, "nothing_to_do": NOTHING_TO_DO, "requeue": REQUEUE}
    return render("job.sbatch", _launch_folder(folder), folder=run, options=lines, **values)


def write_tokenise_job(config: Config, folder: Path) -> Path:
    lines = directives(folder, tokenise_options(config), [])
    return render("tokenise.sbatch", _launch_folder(folder), folder=folder, options=lines)


def write_array(config: Config, folder: Path, number: int, options: Options, scripts: list[Path], at_once: int) -> Path:
    array = {**options, "array": f"0-{len(scripts) - 1}%{at_once}"}
    lines = directives(folder, array, config.cluster.sbatch, "array-%A.log")
    text = rendered("array.sbatch", options=lines, scripts=scripts)
    return write_script(_launch_folder(folder) / f"array-{number}.sbatch", text)


def submit_module(config: Config, folder: Path, module: str, arguments: Sequence[str] = ()) -> str:
    """Runs `python -m module arguments` on every rank, by the same profile and launch path as training.

    `config` comes from `nodes.on_cluster`, and every node must see `folder`. Returns the job's id, for
    `jobs.read_job`; the output goes to `queue.job_log(folder, id)`.
    """
    config = with_target(config).replace({"strategy.name": "ddp", "cluster.time": config.cluster.time or "00:10:00"})
    launch = _launch_folder(folder)
    write_launch_files(config, launch, [module, *arguments])
    lines = directives(folder, {**training_options(config), "no-requeue": True}, config.cluster.sbatch)
    return sbatch(config, render("module.sbatch", launch, folder=folder, options=lines, config=config, cpus=_TASK_CPUS))


def _launch_folder(folder: Path) -> Path:
    """Also makes `logs/`: without it a job fails at once, and cannot say why."""
    for name in ("logs", "launch"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    return folder / "launch"
