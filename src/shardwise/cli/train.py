import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shardwise.cli.common import DryRun, Fresh, Settings, err, out, split_settings
from shardwise.cli.status import format_duration, print_outcome
from shardwise.cli.sweep import Multirun, exit_when_interrupted, sweep

if TYPE_CHECKING:
    from shardwise.api.status import RunStatus
    from shardwise.api.train import Progress


def train(settings: Settings = None, dry_run: DryRun = False, fresh: Fresh = False, multirun: Multirun = False) -> None:
    """Train on this machine, or continue a stopped run."""
    if multirun:
        sweep(settings, dry_run=dry_run, fresh=fresh)
        return
    from shardwise.config import compose

    config = compose(*split_settings(settings))

    from shardwise.api import train as api

    with exit_when_interrupted(), _progress_bar() as progress:
        result = api.train(config, dry_run=dry_run, fresh=fresh, progress=progress)
    if not dry_run:
        print_outcome(result)
    elif result.script:
        err.print("Nothing was started. This runs `accelerate launch`:")
        out.print(shlex.join(["bash", str(result.script), *["NODE_RANK", "HEAD_ADDRESS"] * (config.cluster.nodes > 1)]))


@contextmanager
def _progress_bar() -> Iterator["Progress | None"]:
    """None where there is no terminal, so that a log gets plain lines."""
    if not err.is_terminal:
        yield None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    bar = Progress(
        BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), console=err, refresh_per_second=2
    )
    task = bar.add_task("loading the model")

    def show(status: "RunStatus") -> None:
        bar.start()
        bar.update(task, completed=status.step, total=status.total_steps)
        if status.loss is not None:
            left = format_duration(status.seconds_left or 0)
            bar.update(task, description=f"loss {status.loss:.4f}  {status.tokens_per_s:,.0f} tokens/s  {left} left")

    try:
        yield show
    finally:
        bar.stop()
