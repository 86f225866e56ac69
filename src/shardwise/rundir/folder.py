"""The names in a run folder, and its `run.json`."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from shardwise.config import Config
from shardwise.config.validate import read_config
from shardwise.errors import UserError
from shardwise.files import typed_path, write_atomically
from shardwise.rundir.state import FORMAT, RunState, State, now

log = logging.getLogger(__name__)

_OWN_NAMES = ("config.yaml", "metrics.jsonl", "checkpoints", "model", "results.csv")

# All that a run or a sweep writes at the top of its folder.
OWN_NAMES = (
    *("config.yaml", "run.json", "lock.json", "metrics.jsonl", "samples.json", "results.csv", "sweep.json"),
    *("report.html", "stop", "launch", "logs", "checkpoints", "skeleton", "tokens", "model", "exports", "profile"),
    "trackers",
)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, config: Config) -> Self:
        assert config.run.dir
        return cls(Path(config.run.dir))

    @classmethod
    def existing(cls, path: str | Path) -> Self:
        folder = cls(typed_path(path))
        if not folder.exists():
            raise UserError(f"{path} is not a run folder: it has no run.json. Runs are under runs/ by default.")
        return folder

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples_file(self) -> Path:
        return self.path / "samples.json"

    @property
    def stop_file(self) -> Path:
        """Workers save and stop when it appears. It holds the reason."""
        return self.path / "stop"

    @property
    def launch(self) -> Path:
        return self.path / "launch"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def skeleton(self) -> Path:
        """All of a Hugging Face folder but the weights."""
        return self.path / "skeleton"

    @property
    def model(self) -> Path:
        return self.path / "model"

    def export(self, step: int, merged: bool = False) -> Path:
        return self.path / "exports" / f"step-{step}{'-merged' if merged else ''}"

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def check_usable(self) -> None:
        """A run must not write over files that are not a run's."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run.dir={self.path} is a file. Choose a folder.")
        if not self.exists() and (taken := [name for name in _OWN_NAMES if (self.path / name).exists()]):
            raise UserError(f"run.dir={self.path} is not a run, but already has {taken[0]}. Choose another folder.")

    def config(self) -> Config:
        return read_config(self.config_file).replace({"run.dir": str(self.path)})

    def state(self) -> RunState:
        path = self.path / "run.json"
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise UserError(
                    f"{path} has format {fields['format']}, from a newer Shardwise; this one reads up to {FORMAT}. "
                    "Upgrade Shardwise."
                )
            return RunState.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged. Restore it from a copy, or start again with --fresh.") from None

    def write_state(self, state: RunState) -> None:
        write_atomically(self.path / "run.json", state.model_dump_json(indent=2) + "\n")

    @contextmanager
    def editing_state(self) -> Iterator[RunState]:
        """For the holder of the lock."""
        state = self.state()
        yield state
        self.write_state(state)

    def record_end(self, outcome: State, reason: str, error: str | None = None) -> None:
        with self.editing_state() as state:
            state.state, state.error = outcome, error
            if state.launches and state.launches[-1].ended is None:
                state.launches[-1].ended, state.launches[-1].reason = now(), reason

    def request_stop(self, reason: str = "request") -> None:
        write_atomically(self.stop_file, reason)

    def stop_request(self) -> str | None:
        try:
            return self.stop_file.read_text().strip() or "request"
        except FileNotFoundError:
            return None

    def is_finished(self, total_steps: int) -> bool:
        state = self.state()
        return state.state == "finished" and state.step >= total_steps and self.model.is_dir()

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot create run.dir={self.path}: {error.strerror}. Choose another folder.") from None

    def move_aside(self, config: Config) -> None:
        """For `--fresh`. `config` is that of the run that takes its place."""
        inputs = [config.model.name, config.data.path, config.data.eval_path, config.model.chat_template]
        for needed in (Path.cwd(), *(Path(name) for name in inputs if isinstance(name, str))):
            if needed.is_absolute() and needed.resolve().is_relative_to(self.path.resolve()):
                raise UserError(f"--fresh would move {self.path}, and {needed} with it. Choose another run.dir.")
        stem = f"{self.path.name}.{datetime.now():%Y%m%d-%H%M%S}"
        names = (self.path.with_name(stem + (f"-{attempt}" if attempt else "")) for attempt in range(1000))
        try:
            log.info("Moved the earlier run to %s.", self.path.rename(next(n for n in names if not n.exists())))
        except OSError as error:
            raise UserError(f"--fresh cannot move {self.path}: {error.strerror}. Choose another run.dir.") from None
