"""What `run.sh` starts on each node: `python -m shardwise.launchers.supervisor NODE_RANK accelerate launch ...`.

It runs that command in its own process, and so is the parent of the node's ranks. It passes signals on to them,
ends them if they hang, and notes how they ended. On the first node it also holds the lock and records the verdict.
"""

import gc
import itertools
import logging
import math
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from shardwise.checkpoint.format import partial_checkpoints
from shardwise.config import Config
from shardwise.errors import RunError, UserError, first_line
from shardwise.launchers.ending import conclude, disk_shortage, launch_facts
from shardwise.launchers.hangs import HangDetector, describe_hang, stacks
from shardwise.launchers.local import stop_signals
from shardwise.run.folder import RunFolder
from shardwise.run.launch_notes import REPORTS_PER_LIMIT, Hang, Hosts, LaunchNotes, Stall
from shardwise.run.lifecycle import Exit, Reason
from shardwise.run.lock import TOKEN_VARIABLE
from shardwise.run.log import log_to_stdout
from shardwise.run.record import Record, held_record

log = logging.getLogger("shardwise.supervisor")

_LOOK_SECONDS = 1  # for another node's word that the launch hangs
_STACK_SECONDS = 0.5  # for a rank to print its stacks; less than `Lifeline` leaves once one has died


class Supervisor:
    def __init__(self, folder: RunFolder, node: int) -> None:
        self._folder, self._node, self._notes = folder, node, LaunchNotes.of(folder.path)
        self._signals: list[int] = []
        self._holding, self._has_ended, self._has_killed = ExitStack(), False, False

    def run(self) -> int:
        """Returns the exit code."""
        self._relay_signals()
        is_run = self._folder.exists()  # the doctor's programs keep no record
        with self._holding:
            record = self._take_run() if is_run and self._node == 0 else None
            os.environ.update(self._notes.environment)
            if is_run:
                self._watch()
            code = self._launch()
            self._has_ended = True
            if record and record.lock.is_ours():
                more = {"was_killed_on_purpose": self._has_killed, "disk_shortage": disk_shortage(self._folder)}
                conclude(record, launch_facts(self._folder.path, None, **more))
        return code or (128 + self._signals[0] if self._signals else 0)

    def _take_run(self) -> Record:
        record = self._holding.enter_context(held_record(self._folder, os.environ.get(TOKEN_VARIABLE)))
        os.environ[TOKEN_VARIABLE] = record.lock.token
        self._notes.open_unless_announced(len(self._folder.state().launches))
        return record

    def _watch(self) -> None:
        if (config := self._folder.config()).monitor.hang_minutes:
            threading.Thread(target=self._watch_for_hangs, args=(config,), daemon=True).start()

    def _launch(self) -> int:
        try:
            from accelerate.commands.launch import main as launch  # its other commands would import transformers

            launch()
        except SystemExit as exit_:
            return exit_.code if isinstance(exit_.code, int) else 1
        except Exception as error:
            self._print_failure(error)
            self._notes.write_exits(f"node-{self._node}", *exits_of(error))
            return 1
        return 0

    def _print_failure(self, error: Exception) -> None:
        traceback.print_exception(error)

    def _relay_signals(self) -> None:
        """torch would pass one on too, but kills the ranks 30 s later, in the middle of a step or a save."""
        os.environ["PET_SIGNALS_TO_HANDLE"] = "SIGQUIT"
        # Python's handlers would wait for the main thread, which is in C for as long as it waits for other nodes.
        numbers, (reader, writer) = stop_signals(), os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in numbers:
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._listen, args=(reader, numbers), daemon=True).start()

    def _listen(self, reader: int, numbers: list[signal.Signals]) -> None:
        while True:
            if (number := os.read(reader, 1)[0]) not in numbers:
                continue
            self._has_killed |= number == signal.SIGINT and bool(self._signals)  # schedulers repeat SIGTERM
            self._signals.append(number)
            ranks = node_ranks()
            send_to_groups(ranks, signal.SIGKILL) if self._has_killed else self._ask_to_stop(ranks)
            if not ranks and not self._has_ended:
                self._leave(number)

    def _ask_to_stop(self, ranks: list[psutil.Process]) -> None:
        send_to_groups(ranks, signal.SIGTERM)

    def _leave(self, number: int) -> None:
        """For a signal that comes before any rank has started, when there is nothing to save."""
        self._holding.close()
        os._exit(128 + number)

    def _watch_for_hangs(self, config: Config) -> None:
        hang = self._await_hang(config)
        for process in node_ranks():
            with suppress(psutil.Error, KeyError):
                if (rank := int(process.environ()["RANK"])) in hang.silent_ranks:
                    print(f"Stack of rank {rank}, which did not answer:", flush=True)
                    send_to_groups([process], signal.SIGUSR2, signal.SIGCONT)
                    time.sleep(0.05)
        time.sleep(_STACK_SECONDS)
        send_to_groups(node_ranks(), signal.SIGKILL)

    def _await_hang(self, config: Config) -> Hang:
        """Until this node has ranks, the notes may be those of an earlier launch."""
        period = 60 * (config.monitor.hang_minutes or 0) / REPORTS_PER_LIMIT
        detector, has_peers = HangDetector(config.world_size, period), config.cluster.nodes > 1
        looks = math.ceil(period / _LOOK_SECONDS) if has_peers else 1
        while True:
            for _ in range(looks):
                time.sleep(period / looks)
                if (hang := next(iter(self._notes.read(Hang)), None)) and node_ranks():
                    return hang
            with suppress(OSError):  # the file system's hiccup
                if node_ranks() and (hang := self._find_hang(detector, int(config.cluster.devices))):
                    time.sleep(2 * _LOOK_SECONDS if has_peers else 0)  # the others' stacks come first
                    return hang

    def _find_hang(self, detector: HangDetector, ranks_per_node: int) -> Hang | None:
        """The node of the lowest rank that still answers decides, since any other may be the frozen one."""
        partial = partial_checkpoints(self._folder.checkpoints)
        written = sum(file.stat().st_size for folder in partial for file in folder.glob("*"))
        reports = detector.look(self._notes.read(Stall), written)
        if not reports or min(reports) // ranks_per_node != self._node:
            return None
        hosts = next((each.by_rank for each in self._notes.read(Hosts)), ["its node"] * detector.world_size)
        message, hang = describe_hang(reports, hosts), Hang(silent_ranks=sorted({*range(len(hosts))} - reports.keys()))
        log.error(message)
        print(stacks(reports), flush=True)
        self._notes.write_exits("hang", Exit(reason=Reason.HANG, error=message, is_explained=True))
        self._notes.write(hang)
        return hang


def exits_of(error: Exception) -> list[Exit]:
    """From what torch's launcher raised. The rank that it blames comes first, and those that it ended itself last."""
    if not (failures := getattr(error, "failures", None)):
        return [Exit(reason=Reason.ERROR, error=f"{type(error).__name__}: {first_line(error)}")]
    blamed = min(failures, key=lambda rank: failures[rank].timestamp)
    ranks = sorted(failures, key=lambda rank: (rank != blamed, failures[rank].exitcode == -signal.SIGTERM))
    return [Exit(rank, status=failures[rank].exitcode) for rank in ranks]


def node_ranks() -> list[psutil.Process]:
    """Unlike the launcher's other children, each leads a process group."""
    found = []
    for child in psutil.Process().children():
        with suppress(ProcessLookupError):
            if os.getpgid(child.pid) == child.pid:
                found.append(child)
    return found


def send_to_groups(ranks: list[psutil.Process], *numbers: signal.Signals) -> None:
    for rank, number in itertools.product(ranks, numbers):
        with suppress(ProcessLookupError):
            os.killpg(rank.pid, number)


def main(kind: type[Supervisor] = Supervisor) -> int:
    gc.set_threshold(100_000)  # or a quarter of torch's import goes to searching its objects for garbage
    log_to_stdout()
    node, folder = int(sys.argv[1]), Path.cwd().parent  # run.sh works in launch/
    sys.argv = ["accelerate launch", *sys.argv[4:]]
    try:
        return kind(RunFolder(folder), node).run()
    except (UserError, RunError) as error:
        log.error(str(error))
        LaunchNotes.of(folder).write_error(f"node-{node}", str(error))
        return 1


def end_with(code: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # taking torch apart takes half a second


if __name__ == "__main__":
    end_with(main())
