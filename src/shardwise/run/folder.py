"""The names in a run folder, and what can be read off them."""

import json
import logging
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Self

from shardwise.assets import cache_folder
from shardwise.config import Config
from shardwise.config.schema.evaluation import Eval
from shardwise.config.text import read_settings
from shardwise.config.validate import read_config, validate
from shardwise.errors import UserError, not_one_run
from shardwise.files import read_versioned, typed_path, unused_name, write_atomically
from shardwise.run.best import BestFolder
from shardwise.run.lifecycle import Reason
from shardwise.run.lock import RunLock
from shardwise.run.metrics import last_lines, read_evaluations
from shardwise.run.paths import follow_move
from shardwise.run.state import FORMAT, RunState, UserScript

log = logging.getLogger(__name__)

# All that a run or a sweep writes at the top of its folder.
OWN_NAMES = (
    *("config.yaml", "run.json", "lock.json", "metrics.jsonl", "samples.json", "report.html", "stop"),
    *("launch", "logs", "checkpoints", "skeleton", "model", "best", "exports", "evaluations", "profile", "trackers"),
    *("sweep.json", "results.csv"),
)
NO_MODEL = {"model.name": "none"}  # a config must name one, and a user's script brings its own
SCRIPT_STOPPED = "The script was stopped. The same command starts it again; resuming is up to the script."


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, config: Config) -> Self:
        assert config.run.dir
        return cls(Path(config.run.dir))

    @classmethod
    def existing(cls, path: str | Path, *, or_script: bool = False) -> Self:
        folder = cls(typed_path(path))
        if folder.is_sweep():
            raise not_one_run(path)
        if not folder.exists():
            raise UserError(f"{path} is not a run folder: it has no run.json. Runs are under runs/ by default.")
        if not or_script:
            folder.check_no_script()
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
    def tokens(self) -> Path:
        """The run's own copy, which outlives the cache and the version that made it."""
        return self.launch / "tokens"

    @property
    def reference(self) -> Path:
        """The log-probabilities of the model that the run starts from."""
        return self.launch / "reference"

    def reference_pieces(self) -> int:
        return len(list(self.reference.glob("*/*.bin")))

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

    @property
    def best(self) -> BestFolder:
        return BestFolder(self.path)

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations"

    @property
    def questions_file(self) -> Path:
        return self.launch / "questions.json"

    def export(self, step: int, merged: bool = False) -> Path:
        return self.path / "exports" / f"step-{step}{'-merged' if merged else ''}"

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def is_sweep(self) -> bool:
        return (self.path / "sweep.json").is_file()

    def script(self) -> UserScript | None:
        """For a run of `shardwise launch`. Whoever needs more of a damaged run.json will say so."""
        with suppress(UserError):
            return self.state().user_script
        return None

    def check_no_script(self) -> None:
        if script := self.script():
            raise UserError(
                f"{self.path} is a run of your own script, {script.path}. Its model, checkpoints and metrics are "
                "wherever that writes them, so only `shardwise launch`, `status` and `stop` work on this folder."
            )

    def saved_step(self) -> int:
        """Of the newest checkpoint, or 0."""
        return next((int(path.name.removeprefix("step-")) for path in step_folders(self.checkpoints)), 0)

    def has_begun(self) -> bool:
        """A run that has not made a step has nothing to lose, so its settings may still change."""
        steps = [line["step"] for line in last_lines(self.metrics_file, 1)]
        traces = (self.model.exists(), self.best.read(), self.saved_step(), *steps)
        return self.exists() and any(traces)

    def check_usable(self, inputs: Iterable[Path] = ()) -> None:
        """A run must not write over files that are not a run's, nor over those that it reads."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            what = "a file" if self.path.exists() else "a link that leads nowhere"
            raise UserError(f"run.dir={self.path} is {what}. Choose a folder.")
        taken = [name for name in OWN_NAMES if os.path.lexists(self.path / name)]
        if RunLock(self.path).is_written():  # by a command that is about to write run.json
            taken.remove("lock.json")
        if taken and not self._is_run():
            raise UserError(f"run.dir={self.path} is not a run, but already has {taken[0]}. Choose another folder.")
        # An export is never replaced, so it may be an input.
        if inside := _first_inside([self.path / name for name in taken if name != "exports"], inputs):
            raise UserError(f"run.dir={self.path} writes to {inside}, which is one of its inputs. Move that out.")

    def config(self) -> Config:
        """Inputs that have moved along with the run are found where they are now."""
        if self.script():
            settings = read_settings(self.config_file, limited=False) | NO_MODEL | {"run.dir": str(self.path)}
            return validate(settings, dict.fromkeys(settings, self.config_file))
        recorded = read_config(self.config_file)
        return follow_move(recorded, Path(recorded.run.dir or self.path), self.path).replace(
            {"run.dir": str(self.path)}
        )

    def last_place(self) -> Path:
        """Where the folder was when its paths were written down."""
        with suppress(UserError):
            return Path(read_settings(self.config_file, limited=False).get("run.dir") or self.path)
        return self.path

    def earlier_places(self) -> list[str]:
        """Its default name and its recorded paths may stem from any of them."""
        places = {str(self.last_place())}
        with suppress(UserError):
            places.update(self.state().moved_from)
        return sorted(places - {str(self.path)})

    def state(self) -> RunState:
        path = self.path / "run.json"
        try:
            return RunState.model_validate(read_versioned(path, FORMAT))
        except ValueError:
            raise UserError(f"{path} is damaged. Restore it from a copy, or start again with --fresh.") from None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None

    def outcome(self) -> str:
        """For the last line of a log."""
        state = self.state()
        if state.user_script:
            return "The script has finished." if state.state == "finished" else SCRIPT_STOPPED
        if state.state == "finished":
            return f"Finished after {state.step} steps. The model is in {self.model}"
        if state.step == state.rung:
            return f"Stopped, with step {state.step} saved. The sweep's halving decides whether this trial goes on."
        return f"Stopped, with step {state.step} saved. The same command resumes the run."

    def request_stop(self, reason: Reason = Reason.REQUEST) -> None:
        write_atomically(self.stop_file, reason)

    def stop_request(self) -> Reason | None:
        try:
            return Reason(self.stop_file.read_text().strip())
        except ValueError:  # a user may leave anything there
            return Reason.REQUEST
        except FileNotFoundError:
            return None

    def is_finished(self, total_steps: int, settings: Eval) -> bool:
        # `model/` leaves before a longer run's first step, so a launch that failed earlier has undone nothing.
        return self.is_last_step(self.state().step, total_steps, settings) and self.model.is_dir()

    def is_last_step(self, step: int, total_steps: int, settings: Eval) -> bool:
        best = self.best.read() if settings.patience else None
        return step >= total_steps or bool(best and self.is_out_of_patience(best.step, step, settings))

    def is_out_of_patience(self, best_step: int, step: int, settings: Eval) -> bool:
        """A sweep's rungs do not count, since a run outside a sweep has none."""
        lines = read_evaluations(self.metrics_file) if settings.patience else []
        since = [line for line in lines if best_step < line["step"] <= step and not line.get("rung")]
        return sum(settings.selected in line for line in since) >= (settings.patience or math.inf)

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot create run.dir={self.path}: {error.strerror}. Choose another folder.") from None

    def check_movable(self, inputs: Iterable[Path]) -> None:
        """For `--fresh`. `inputs` are those of the run that takes its place."""
        if inside := _first_inside([self.path], [Path.cwd(), cache_folder(), *inputs]):
            raise UserError(f"--fresh would move {self.path}, and {inside} with it. Choose another run.dir.")

    def move_aside(self) -> None:
        RunLock(self.path).check_free()
        real = self.path.resolve()  # a link stays, so that the new run is on the same disk
        try:
            aside = real.rename(unused_name(real.with_name(f"{real.name[:200]}.{datetime.now():%Y%m%d-%H%M%S}")))
            real.mkdir()
        except OSError as error:
            raise UserError(f"--fresh cannot move {self.path}: {error.strerror}. Choose another run.dir.") from None
        log.info("Moved the earlier run to %s.", aside)

    def _is_run(self) -> bool:
        """Other programs write a run.json too. Ours may be damaged, which `--fresh` mends."""
        with suppress(OSError, ValueError, TypeError):
            if {"format", "total_steps", "launches"} <= set(json.loads((self.path / "run.json").read_bytes())):
                return True
        return self.exists() and self.config_file.is_file() and (self.skeleton / "config.json").is_file()


def step_folders(checkpoints: Path) -> list[Path]:
    """Newest first."""
    return sorted(checkpoints.glob("step-" + "[0-9]" * 8), reverse=True)


def _first_inside(places: list[Path], paths: Iterable[Path]) -> Path | None:
    """Also one that is only reached through such a place, by a link in it."""
    real = {place.resolve() for place in places}

    @cache
    def is_inside(path: Path) -> bool:
        resolved = path.resolve()
        return not real.isdisjoint((resolved, *resolved.parents)) or (path != path.parent and is_inside(path.parent))

    return next(filter(is_inside, paths), None) if real else None
