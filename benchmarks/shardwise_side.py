"""The `shardwise` command, for a run that is killed before it saves and so needs no disk for its checkpoints."""

from unittest import mock

from shardwise.cli import main

if __name__ == "__main__":
    with mock.patch("shardwise.commands.pipeline.check_disk"):
        main()
