"""Job scripts of the first release, which may still be in a queue, run `python -m shardwise.api.job`."""

from pathlib import Path

__path__ = [str(Path(__file__).with_name("commands"))]
