import sys
from pathlib import Path

from shardwise.worker.imports import without_garbage_collection
from shardwise.worker.stopping import StopSignal

# Before torch, whose import takes seconds in which a signal would otherwise kill the rank.
stop_signal = StopSignal()

with without_garbage_collection():
    from shardwise.worker.main import main

main(Path(sys.argv[-1]).resolve(), stop_signal)  # some launchers put --local_rank first
