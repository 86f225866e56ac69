"""The supervisor of a user's script: `python -m shardwise.launchers.script_supervisor NODE_RANK accelerate launch ...`.

Our own ranks look for a request to stop, and say how they ended. A script does neither, so this does both for it.
"""

import logging
import os
import signal
import threading
import time
from contextlib import suppress

import psutil

from shardwise.launchers.program import remove_swap_folder
from shardwise.launchers.supervisor import Supervisor, end_with, main, node_ranks, send_to_groups
from shardwise.run.folder import RunFolder
from shardwise.run.lifecycle import Exit, Reason
from shardwise.run.lock import RunLock, slurm_attempt
from shardwise.run.record import Record
from shardwise.run.state import Launch, installed_versions

log = logging.getLogger("shardwise.supervisor")

_LOOK_SECONDS = 0.5
_LAYOUT = ("strategy.name", "offload.name", "cluster.nodes", "cluster.devices")


class ScriptSupervisor(Supervisor):
    def __init__(self, folder: RunFolder, node: int) -> None:
        super().__init__(folder, node)
        self._config, self._script = folder.config(), folder.state().user_script
        self._told: list[psutil.Process] = []  # the ranks that have had the signal

    def _take_run(self) -> Record:
        record, config = super()._take_run(), self._config
        layout = {key: value for key, value in config.settings().items() if key in _LAYOUT}
        record.launched(Launch(layout=layout, versions=installed_versions(), job_id=slurm_attempt()[0]), 0, [])
        return record

    def _watch(self) -> None:
        """A hang cannot be told from a long step, so only requests to stop are watched for."""
        threading.Thread(target=self._pass_on_request, daemon=True).start()

    def _launch(self) -> int:
        assert self._script
        os.chdir(self._script.cwd)
        os.environ["PWD"] = self._script.cwd
        code = super()._launch()
        self._has_ended = True
        send_to_groups(self._told, signal.SIGTERM)  # whatever they have left behind
        remove_swap_folder(self._config)
        if not code:
            self._notes.write_exits(f"node-{self._node}", Exit(status=0))
        if not code and self._node == 0:
            self._await_the_other_nodes()
        return code

    def _await_the_other_nodes(self) -> None:
        """torch reports success for this node's ranks alone."""
        while self._notes.ended_nodes() < self._config.cluster.nodes:
            if self._signals:
                return
            time.sleep(_LOOK_SECONDS)
        if not any(each.reason or each.status for each in self._notes.exits()):
            self._notes.write_exits("finished", Exit(reason=Reason.FINISHED))

    def _print_failure(self, error: Exception) -> None:
        """torch's account of a failed rank would bury the script's own traceback."""
        if not hasattr(error, "failures"):
            super()._print_failure(error)

    def _ask_to_stop(self, ranks: list[psutil.Process], reason: Reason = Reason.SIGNAL) -> None:
        """Only the ranks get it: a data loader's workers would die of it, and take a rank that is saving with them."""
        if self._told or self._has_ended:
            return
        self._told = ranks
        self._notes.write_exits(f"stop-{self._node}", Exit(reason=reason))
        for rank in ranks:
            with suppress(psutil.Error):
                rank.terminate()

    def _pass_on_request(self) -> None:
        has_started = False
        while not (reason := self._request()):
            has_started = has_started or bool(node_ranks())
            time.sleep(_LOOK_SECONDS)
        if not ((ranks := node_ranks()) or has_started or self._has_ended):
            self._ask_to_stop(ranks, reason)
            self._leave(signal.SIGTERM)
        log.info("Sending the script SIGTERM (%s).", reason.replace("_", " "))
        self._ask_to_stop(ranks, reason)
        while self._folder.stop_request() is Reason.TIME_LIMIT:  # SLURM ends that, unless a user is sooner
            time.sleep(_LOOK_SECONDS)
        time.sleep(seconds := self._config.cluster.lead_seconds)
        log.warning("The script has not ended in %d s (cluster.warn_seconds), so it is killed.", seconds)
        send_to_groups(node_ranks(), signal.SIGKILL)

    def _request(self) -> Reason | None:
        with suppress(OSError):  # the file system's hiccup
            holder = RunLock(self._folder.path).holder() if self._node == 0 else None
            if holder and (holder.living_processes() or [True])[0] is False:  # the command was killed
                self._folder.request_stop(Reason.ORPHANED)
            return self._folder.stop_request()
        return None


if __name__ == "__main__":
    end_with(main(ScriptSupervisor))
