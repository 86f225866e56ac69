"""A sweep's trials as SLURM job arrays. Under `cluster.max_queued`, each trial that ends submits the next ones.

It can, since the sweep always leaves one place in the queue free.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardwise.commands.queueing import ask_slurm, record_job, slurm_name
from shardwise.config import Config
from shardwise.config.sweep import Sweep
from shardwise.errors import UserError
from shardwise.launchers.scripts import launch_folder
from shardwise.launchers.slurm.batch_scripts import write_array
from shardwise.launchers.slurm.client import NoAnswerError, QueueFullError, SlurmError, patiently
from shardwise.launchers.slurm.controller import most_array_tasks
from shardwise.launchers.slurm.jobs import count_jobs
from shardwise.launchers.slurm.options import Options
from shardwise.launchers.slurm.queue import live_jobs
from shardwise.launchers.slurm.sbatch import held_job
from shardwise.run.folder import RunFolder
from shardwise.run.lock import slurm_attempt
from shardwise.spec.slurm_options import option_value
from shardwise.sweep.index import TrialEntry, read_index
from shardwise.sweep.scheduler import Prepared
from shardwise.sweep.waiting import Task, Waiting, one_feeder

log = logging.getLogger(__name__)

_ARRAY_THROTTLE = 8
_MOST_TASKS = 1000

Array = list[Prepared]


def accepted_arrays(
    spec: Sweep, runs: Sequence[Prepared], entries: dict[str, TrialEntry], dry_run: bool
) -> list[Array]:
    """The trials of an array that SLURM refuses are skipped. A full queue or a silence is no fault of theirs."""
    accepted = []
    for array in _arrays(runs):
        config, options = array[0].config, array[0].job_options
        limit, is_array = config.cluster.max_queued, most_array_tasks(config.cluster.slurm_cluster) > 0
        if limit and limit < len(runs) + bool(spec.halving) and limit <= (kept := _places_kept(spec)):
            raise UserError(
                f"cluster.max_queued={limit} is too few for trials to submit one another, which takes {kept + 1}. "
                "Submit its trials one by one, or run it inside one allocation."
            )
        try:
            tasks = {"array": f"0-{0 if limit else len(array) - 1}"} if is_array else {}
            ask_slurm(config, {**options, **tasks}, dry_run)
        except (NoAnswerError, QueueFullError) as error:
            if isinstance(error, NoAnswerError) or not limit:
                raise
        except SlurmError as refusal:
            for run in array:
                entries[run.folder.path.name].skipped = " ".join(str(refusal).splitlines())
            continue
        accepted.append(array)
    return accepted


def submit_arrays(
    spec: Sweep, arrays: list[Array], starters: Mapping[RunFolder, Path], dry_run: bool
) -> tuple[list[Path], list[str]]:
    """Returns the arrays' scripts, and their ids. `starters` has each trial's batch script."""
    if not arrays:
        return [], []
    config, count, at_once = arrays[0][0].config, sum(map(len, arrays)), spec.parallel or _ARRAY_THROTTLE
    if (limit := config.cluster.max_queued) and not dry_run and count + bool(spec.halving) > _room(config):
        return [], _begin_feeding(spec, [run for array in arrays for run in array], at_once)
    if limit and count > limit:
        log.info("These are more trials than cluster.max_queued. Without --dry-run, they are submitted as others end.")
    scripts, job_ids = [], []
    for number, array in enumerate(arrays, 1):
        tasks = {run.folder: starters[run.folder] for run in array}
        scripts.append(_script(array[0].config, spec.dir, number, array[0].job_options, list(tasks.values()), at_once))
        job_ids += [] if dry_run else [_submit(array[0].config, scripts[-1], list(tasks))]
    return scripts, job_ids


def feed(sweep: Path) -> None:
    """For a trial's job that is about to end. If it is the last, it waits a while for room."""

    def once() -> None:
        with one_feeder(sweep):
            _submit_waiting(sweep, places_kept=0)

    if Waiting.read(sweep).tasks:
        patiently(once, QueueFullError)


def _begin_feeding(spec: Sweep, runs: Array, at_once: int) -> list[str]:
    launch_folder(spec.dir)
    with one_feeder(spec.dir):
        tasks = {task.name: task for task in [*Waiting.read(spec.dir).tasks, *map(_task, runs)]}
        Waiting(at_once=at_once, tasks=list(tasks.values())).write(spec.dir)
        # The job between two rungs leaves its own place free.
        job_ids = _submit_waiting(spec.dir, _places_kept(spec) - bool(spec.halving and slurm_attempt()[0]))
    if left := len(Waiting.read(spec.dir).tasks):
        log.info("%d trials wait for room under cluster.max_queued. Each trial that ends submits the next.", left)
    return job_ids


def _submit_waiting(sweep: Path, places_kept: int) -> list[str]:
    waiting, job_ids = Waiting.read(sweep), list[str]()
    if not (tasks := waiting.tasks):
        return []
    live = patiently(lambda: live_jobs([RunFolder(sweep / name) for name in read_index(sweep).trials]))
    busy = sum(run.state().state in ("queued", "running") for run in live)
    config = RunFolder(sweep / tasks[0].name).config()
    count = min(_room(config) - places_kept, waiting.at_once - busy)
    while tasks and count > 0:
        config = RunFolder(sweep / tasks[0].name).config()
        alike = [task for task in tasks[: min(count, _array_size(config))] if _are_alike(sweep, task, tasks[0], config)]
        runs = [RunFolder(sweep / task.name) for task in alike]
        starters = [run.launch / "job.sbatch" for run in runs]
        script = _script(config, sweep, "next", tasks[0].options, starters, waiting.at_once)
        try:
            job_ids.append(_submit(config, script, runs))
            tasks, count = [task for task in tasks if task not in alike], count - len(alike)
        except QueueFullError:  # the site counts jobs that we do not
            count = len(alike) // 2
    if not (job_ids or busy):
        raise QueueFullError(
            f"Your other jobs leave no room for a trial under cluster.max_queued={config.cluster.max_queued}, "
            "or the site's limit is lower. Repeat the sweep's command when some have ended."
        )
    return job_ids


def _are_alike(sweep: Path, task: Task, first: Task, config: Config) -> bool:
    return task.options == first.options and RunFolder(sweep / task.name).config().cluster == config.cluster


def _places_kept(spec: Sweep) -> int:
    """One for a trial to submit the next, and one for the job between two rungs."""
    return 2 if spec.halving else 1


def _room(config: Config) -> int:
    cluster = config.cluster
    partition = option_value(cluster.sbatch, "partition") or cluster.partition
    return (cluster.max_queued or _MOST_TASKS) - patiently(lambda: count_jobs(partition, cluster.slurm_cluster))


def _task(run: Prepared) -> Task:
    state, name = run.folder.state(), run.folder.path.name
    return Task(name=name, options=dict(run.job_options), job_id=state.job_id, launches=len(state.launches))


def _array_size(config: Config) -> int:
    return max(1, min(_MOST_TASKS, most_array_tasks(config.cluster.slurm_cluster)))


def _arrays(runs: Sequence[Prepared]) -> list[Array]:
    """The tasks of an array all get the same resources."""
    by_resources: dict[str, Array] = {}
    for run in runs:
        cluster = run.config.cluster
        by_resources.setdefault(repr([run.job_options, cluster.sbatch, cluster.login_shell]), []).append(run)
    sized = [(same, _array_size(same[0].config)) for same in by_resources.values()]
    return [same[start : start + size] for same, size in sized for start in range(0, len(same), size)]


def _script(
    config: Config, sweep: Path, number: int | str, options: Options, starters: list[Path], at_once: int
) -> Path:
    """Where arrays are turned off, there is one trial, and it is its own job."""
    if not most_array_tasks(config.cluster.slurm_cluster):
        return starters[0]
    return write_array(config, sweep, number, options, starters, at_once)


def _submit(config: Config, script: Path, runs: list[RunFolder]) -> str:
    with held_job(config, script) as job_id:
        name, is_array = slurm_name(config, job_id), script.name.startswith("array-")
        for task, run in enumerate(runs):
            record_job(run, f"{job_id}_{task}" if is_array else job_id, name)
    return job_id
