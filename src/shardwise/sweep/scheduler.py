"""Runs trials on this machine, each as soon as enough devices are free."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack

from shardwise.commands.launch import PreparedScript
from shardwise.commands.pipeline import PreparedRun
from shardwise.errors import Interrupted, RunError, UserError
from shardwise.hardware import cards, machine
from shardwise.launchers.local import LocalLaunch, caught_signals
from shardwise.launchers.slurm.allocation import allocation_command
from shardwise.run.folder import RunFolder
from shardwise.run.lifecycle import Reason
from shardwise.run.record import held_record

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2

Prepared = PreparedRun | PreparedScript


class Devices:
    """The GPUs as a worker would name them; without any, the cores."""

    def __init__(self) -> None:
        self.variable = cards.choosing_variable(machine.torch_backend())
        count, named = len(machine.gpus()), list(filter(None, os.environ.get(self.variable, "").split(",")))
        if count and named and all(name.startswith("MIG-") for name in named):
            count = len(named)  # a run can use only one slice, but each trial its own
        self.all = named[:count] or list(map(str, range(count or machine.cores())))
        self._free = list(self.all)

    def take(self, run: Prepared) -> list[str] | None:
        """None while too few are free. More processes than cores get the machine to themselves."""
        alone = allocation_command(run.config, run.folder)
        count = len(self.all) if alone else min(int(run.config.cluster.devices), len(self.all))
        if count > len(self._free):
            return None
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def give_back(self, taken: list[str]) -> None:
        self._free = [device for device in self.all if device in self._free or device in taken]

    def environment(self, run: Prepared, taken: list[str], at_once: int) -> dict[str, str]:
        if allocation_command(run.config, run.folder):
            return {}
        threads = max(1, machine.cores() // min(len(self.all), at_once * len(taken)))
        return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)), self.variable: ",".join(taken)}


class RunningTrial:
    def __init__(self, run: Prepared, devices: list[str], env: dict[str, str]) -> None:
        self.run, self.devices = run, devices
        with ExitStack() as holding:
            self._program = run.program(holding.enter_context(held_record(run.folder)))
            self._program.config = run.folder.config()  # it may have stepped down
            self.launch = LocalLaunch(self._program, self._program.record, env)
            self._holding = holding.pop_all()

    def end(self, *, was_killed_on_purpose: bool) -> bool:
        """Returns whether it is to start again."""
        folder = self.run.folder
        with self._holding:
            self.launch.end()
            try:
                verdict = self.launch.conclude(was_killed_on_purpose=was_killed_on_purpose)
            except RunError as error:  # another command has taken its folder over
                log.warning("%s failed: %s", folder.path.name, error)
                return False
        if verdict.state == "failed":
            log.warning("%s failed: %s\nThe whole log is %s", folder.path.name, verdict.message, self.launch.log)
        elif verdict.state != "queued":
            where = "" if self._program.script else f" at step {folder.state().step}"
            log.info("%s: %s%s.", folder.path.name, verdict.state, where)
        return verdict.state == "queued"


def run_trials(runs: Sequence[Prepared], sweep: RunFolder, parallel: int | None) -> bool:
    """Returns when all have ended; or False, when the sweep has been asked to stop."""
    devices, waiting, at_once = Devices(), list(runs), min(parallel or len(runs), len(runs))
    running: list[RunningTrial] = []
    stopping = False
    with caught_signals() as signals:
        try:
            while (running or (waiting and not stopping)) and len(signals) < 2:
                if not stopping and (stopping := bool(signals or sweep.stop_request())):
                    log.info("The running trials are asked to save and stop. Ctrl-C again quits at once.")
                    for trial in running:
                        trial.run.folder.request_stop(Reason.SIGNAL if signals else Reason.REQUEST)
                while waiting and not stopping and len(running) < at_once and (taken := devices.take(waiting[0])):
                    run = waiting.pop(0)
                    try:
                        running.append(RunningTrial(run, taken, devices.environment(run, taken, at_once)))
                        log.info("%s: started; %d more to start.", run.folder.path.name, len(waiting))
                    except UserError as error:  # another command has taken its folder meanwhile
                        devices.give_back(taken)
                        log.warning(str(error))
                time.sleep(_POLL_SECONDS)
                for trial in [trial for trial in running if not trial.launch.processes.is_running()]:
                    running.remove(trial)
                    devices.give_back(trial.devices)
                    if trial.end(was_killed_on_purpose=False):
                        waiting.insert(0, trial.run)
        finally:
            for trial in running:
                trial.end(was_killed_on_purpose=True)
            sweep.stop_file.unlink(missing_ok=True)
    if signals:
        raise Interrupted("The sweep is stopped. The same command resumes what is unfinished.", signals[0])
    return not stopping
