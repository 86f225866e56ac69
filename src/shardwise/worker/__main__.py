import gc
import sys
from pathlib import Path

from shardwise.worker.stopping import StopSignal

# Before torch, whose import takes seconds in which a signal would otherwise kill the rank.
stop_signal = StopSignal()

gc.disable()  # a quarter of the imports' time would go to searching their objects for garbage
from shardwise.worker.main import main  # noqa: E402

gc.freeze()
gc.enable()

main(Path(sys.argv[-1]).resolve(), stop_signal)  # some launchers put --local_rank first
