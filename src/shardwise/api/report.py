"""One HTML page about a run or a sweep."""

from pathlib import Path

from shardwise.api.status import run_status
from shardwise.api.sweep import is_sweep, sweep_status
from shardwise.errors import UserError
from shardwise.files import typed_path
from shardwise.rundir.folder import RunFolder
from shardwise.rundir.metrics import last_steps
from shardwise.rundir.report import NAME, write_page


def report(run: str | Path, output: Path | None = None) -> Path:
    """Returns the page's path. The run may be going on, or have failed."""
    page = _sweep_page(run) if is_sweep(run) else _run_page(RunFolder.existing(run))
    target = typed_path(output or run)
    try:
        target = target / NAME if target.is_dir() else target
        write_page(target, page)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another place with --output.") from None
    return target


def _run_page(folder: RunFolder) -> str:
    status = run_status(folder)
    if not last_steps(folder.metrics_file, 1):
        raise UserError(f"{folder.path} has no steps yet (state: {status.state}), so there is nothing to report.")
    from shardwise.rundir.report.run import run_page  # matplotlib takes a second

    return run_page(folder, status)


def _sweep_page(path: str | Path) -> str:
    status = sweep_status(path)
    if not any(last_steps(RunFolder(trial.dir).metrics_file, 1) for trial in status.trials):
        raise UserError(f"No trial of {status.dir} has steps yet, so there is nothing to report.")
    from shardwise.rundir.report.sweep import sweep_page

    return sweep_page(status.model_dump())
