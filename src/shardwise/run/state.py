"""What `run.json` holds. `record.py` writes it."""

import shlex
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 1

State = Literal["created", "queued", "running", "stopped", "failed", "finished"]


def standing(state: str, cut_at: int | None) -> str:
    """The state as tables show it, where a trial that halving has cut is told from one that was stopped."""
    return "cut" if cut_at and state == "stopped" else state


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def installed_versions() -> dict[str, str]:
    """Of the libraries that decide how a run behaves. DeepSpeed need not be there."""
    found = {}
    for name in ("shardwise", "torch", "transformers", "accelerate", "deepspeed", "peft"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


class _Stored(BaseModel):
    model_config = ConfigDict(extra="allow")  # a later version's fields are kept


class Launch(_Stored):
    started: str = Field(default_factory=now)
    ended: str | None = None
    from_step: int = 0
    layout: dict[str, Any] = {}
    versions: dict[str, str] = {}
    fast_paths: list[str] = []  # those that passed their check, and were used
    job_id: str | None = None
    reason: str | None = None  # why it ended: a `lifecycle.Reason`
    predicted: dict[str, Any] = {}
    measured: dict[str, Any] = {}

    @property
    def seconds(self) -> float | None:
        """None until it has ended."""
        if not self.ended:
            return None
        return (datetime.fromisoformat(self.ended) - datetime.fromisoformat(self.started)).total_seconds()


class UserScript(_Stored):
    """What `shardwise launch` runs."""

    path: str
    arguments: list[str]
    cwd: str

    @property
    def command(self) -> str:
        return shlex.join([self.path, *self.arguments])


class RunState(_Stored):
    format: int = FORMAT
    state: State = "created"
    step: int = 0
    total_steps: int = 0
    error: str | None = None
    job_id: str | None = None  # of the latest submission
    after: str | None = None  # the run that must finish before this one is queued
    learned: dict[str, Any] = {}
    # Of the `model`, and of the `data`: all its tokens. Also of its `train` tokens, `held_out` rows and `sources`.
    fingerprints: dict[str, str] = {}
    inputs: dict[str, str] = {}  # the folders that workers read: `tokens` and `weights`
    commits: dict[str, str] = {}  # of the Hub's data sets, by id
    held_out_by: Literal["tokens", "rows"] = "tokens"  # what `data.eval_fraction` hashes; the first release lacks this
    moved_from: list[str] = []  # where the run's folder has been before
    skipped_steps: list[int] = []
    best_step: int | None = None  # whose model is in best/
    rung: int | None = None  # the step at which a halving sweep has this trial evaluate and stop
    cut_at: int | None = None  # the rung that it did not get past
    predicted: dict[str, Any] = {}  # for the layout in config.yaml
    launches: list[Launch] = []
    user_script: UserScript | None = None  # with one there are no steps, and the fingerprints are of it and its command
