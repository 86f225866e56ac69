"""What SLURM jobs do for a sweep: `python -m shardwise.sweep.job next|feed|report SWEEP`."""

import logging
import sys
from contextlib import suppress
from pathlib import Path

from shardwise.errors import RunError, UserError
from shardwise.run.folder import RunFolder
from shardwise.run.log import log_to_stdout
from shardwise.sweep.arrays import feed
from shardwise.sweep.index import read_index
from shardwise.sweep.next_rung import submitted_sweep
from shardwise.sweep.results import report_the_end, sweep_status
from shardwise.sweep.start import sweep

log = logging.getLogger("shardwise.sweep")


def main(action: str, folder: Path) -> int:
    log_to_stdout()
    try:
        if action == "next":
            sweep(submitted_sweep(folder), submit=True, unattended=True)
            return 0
        if action == "feed":
            feed(folder)
        if not any(_is_busy(RunFolder(folder / name)) for name in read_index(folder).trials):
            report_the_end(sweep_status(folder, jobs={}))  # to SLURM, the job that asks is still running
    except (UserError, RunError) as error:
        log.error("%s The sweep's own command resumes it.", error)
        return 1
    return 0


def _is_busy(trial: RunFolder) -> bool:
    with suppress(UserError):
        return trial.state().state in ("queued", "running")
    return False


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
