"""A sweep's folder: `sweep.json`, a run folder a trial, and `results.csv`."""

from pathlib import Path

from pydantic import BaseModel

from shardwise.errors import UserError
from shardwise.files import typed_path, write_atomically
from shardwise.run.folder import RunFolder

FORMAT = 1

_NAME = "sweep.json"


class TrialEntry(BaseModel):
    overrides: dict[str, str]
    skipped: str | None = None  # why it cannot run


class SweepIndex(BaseModel):
    format: int = FORMAT
    trials: dict[str, TrialEntry] = {}  # by the name of the trial's folder

    def write(self, folder: Path) -> None:
        write_atomically(folder / _NAME, self.model_dump_json(indent=2) + "\n")


def is_sweep(folder: str | Path) -> bool:
    return RunFolder(typed_path(folder)).is_sweep()


def read_index(folder: Path) -> SweepIndex:
    try:
        index = SweepIndex.model_validate_json((folder / _NAME).read_bytes())
        if index.model_fields_set != {"format", "trials"}:
            raise UserError(f"{folder / _NAME} is another program's file, so {folder} is not a sweep. Choose another.")
    except FileNotFoundError:
        raise UserError(f"{folder} is not a sweep: it has no {_NAME}.") from None
    except ValueError:
        raise UserError(
            f"{folder / _NAME} is damaged, or another program's. If this is a sweep, "
            'put {"format": 1, "trials": {}} in it and repeat the sweep\'s command.'
        ) from None
    if index.format > FORMAT:
        raise UserError(f"{folder / _NAME} is from a newer Shardwise. Upgrade Shardwise.")
    return index
