"""What each rank of `shardwise evaluate` runs: `python -m shardwise.worker.evaluate FOLDER`."""

import os
import sys
from pathlib import Path

from shardwise.worker.imports import without_garbage_collection

with without_garbage_collection():
    from shardwise.config.validate import read_config
    from shardwise.evaluation.order import Order
    from shardwise.evaluation.scorer import Scorer
    from shardwise.report import write_report
    from shardwise.run.folder import RunFolder
    from shardwise.run.launch_notes import LaunchNotes
    from shardwise.run.lifecycle import Exit, Reason
    from shardwise.worker.connect import connect
    from shardwise.worker.lifeline import Lifeline
    from shardwise.worker.main import report_failure, set_up_logging


def main(folder: Path) -> int:
    rank, notes = int(os.environ["RANK"]), LaunchNotes.of(folder)
    set_up_logging(rank)
    try:
        config, order = read_config(folder / "config.yaml"), Order.read(folder)
        ranks = connect(config)
        lifeline, scorer = Lifeline(ranks), Scorer(config, ranks, order.task, lambda: None)
        for subject in order.subjects:
            scorer.score(subject)
        lifeline.disconnect()
        if ranks.is_main:
            order.conclude()
            write_report(RunFolder.of(config))
            notes.write_exits("rank-0", Exit(0, Reason.FINISHED))
    except Exception as error:
        return report_failure(error, rank, notes)
    return 0


if __name__ == "__main__":
    code = main(Path(sys.argv[-1]))
    sys.stdout.flush()
    os._exit(code)  # threads that wait on a dead peer would keep the interpreter from ending
