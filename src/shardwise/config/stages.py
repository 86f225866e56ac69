"""`model=RUN` and `model=ADAPTER_FOLDER` become the settings that they stand for: a base, and what lies on it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.config.peft import AdapterFolder, is_adapter
from shardwise.config.schema import Config
from shardwise.config.schema.learning import Method
from shardwise.errors import UserError, not_one_run
from shardwise.files import typed_path

Settings = dict[str, Any]

RESULTS = ("model", "best")  # in a run's folder


def stage_settings(config: Config, given: Mapping[str, Any], after: Path | None = None) -> Settings:
    """Those to lay over what was `given`. Without a method there, an adapter is trained on as it was made.

    A run that this one comes `after` gives the same settings now as when it has finished, and so the same folder.
    """
    start, adapter = Path(config.model.name), config.model.adapter
    promised = None
    if result := awaited_result(config.model.name, after):
        start, promised = result, _promised_adapter(result)
    elif start.is_absolute() and os.path.isdir(start):  # noqa: PTH112 (pathlib raises on a long name)
        start = _model_of(start)
    if promised or (start.is_absolute() and os.path.isdir(start) and is_adapter(start)):  # noqa: PTH112
        if adapter:
            raise UserError(f"model={config.model.name} and model.adapter both name an adapter. Keep one.")
        adapter = str(start)
    if not adapter:
        return {} if str(start) == config.model.name or not start.is_absolute() else {"model.name": str(start)}
    if "method.rank" in given and not (promised or Path(adapter).exists()):
        return {}  # as in the config.yaml of a run that has moved, which will find it
    if not promised and awaited_result(adapter, after):
        raise UserError(f"model.adapter={adapter} is still to be written. Name its run as model= instead.")
    folder = promised or AdapterFolder.read(Path(adapter))
    run = _run_around(folder.path)
    learned = run.get("learned", {})
    inherited = {key: value for key, value in learned.items() if key.startswith("model.config.")}
    if given.get("method.name") != "full":
        inherited |= {
            "method.name": "qlora" if learned.get("method.name") == "qlora" else "lora",
            "method.rank": folder.rank,
            "method.alpha": folder.scale() * (config.method.rank if "method.rank" in given else folder.rank),
            "method.targets": learned.get("method.targets") or folder.targets,
        }
    settled = {"model.name": str(start) if start.is_absolute() else config.model.name, "model.adapter": adapter}
    if start == folder.path:
        settled["model.name"], inherited["model.revision"] = _base_of(folder, run, must_exist=not promised)
    return {key: value for key, value in inherited.items() if given.get(key) is None} | settled


def awaited_runs(after: str | Path | None) -> list[Path]:
    """That run, the one that it waits for, and so on, as far as they are unfinished."""
    runs: list[Path] = []
    while after and (run := typed_path(after)) not in runs and (state := _state(run)).get("state") != "finished":
        runs.append(run)
        after = state.get("after")
    return runs


def awaited_result(name: str, after: Path | None) -> Path | None:
    """The `model/` or `best/` that `name` means, if one of the awaited runs is going to write or replace it."""
    if not (awaited := {run.resolve() for run in awaited_runs(after)}):
        return None
    path = typed_path(name)
    result = path if path.name in RESULTS and not _state(path) else path / "model"
    if result.parent.resolve() not in awaited:
        return None
    if (state := _state(result.parent)).get("user_script"):
        raise UserError(f"model={name} is to come from your own script, so nothing is known of it. Wait for that.")
    return result if state else None


def _model_of(folder: Path) -> Path:
    """A run's result; any other folder as it is."""
    if (folder / "sweep.json").is_file():
        raise not_one_run(folder, "model=")
    if not (state := _state(folder)) or (folder / "config.json").is_file():
        return folder
    if state.get("user_script"):
        raise UserError(f"model={folder} is a run of your own script. Name the folder where that saved its model.")
    if not (folder / "model").is_dir():
        raise UserError(
            f"model={folder} is a run that has not finished: it is at step {state.get('step')} of "
            f"{state['total_steps']}. Finish it, queue this behind it with `submit --after {folder}`, or name the "
            f"folder that `shardwise export {folder}` writes."
        )
    return folder / "model"


def _promised_adapter(result: Path) -> AdapterFolder | None:
    """As its run will write it, but without tensors."""
    learned = _state(result.parent)["learned"]
    method = Method.model_validate({key: learned[f"method.{key}"] for key in ("name", "rank", "alpha")})
    base = {"base_model_name_or_path": learned["model.name"], "revision": learned.get("model.revision")}
    settings = {"r": method.rank, "lora_alpha": method.lora_alpha, **base}
    return AdapterFolder(result, settings, {}) if method.adapters else None


def _state(folder: Path) -> Settings:
    try:
        state = json.loads((folder / "run.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return state if isinstance(state, dict) and "total_steps" in state else {}


def _run_around(adapter: Path) -> Settings:
    """The record of the run whose `model/`, `best/` or export this is."""
    if adapter.parent.name == "exports":
        return _state(adapter.parents[1])
    return _state(adapter.parent) if adapter.name in RESULTS else {}


def _base_of(adapter: AdapterFolder, run: Settings, must_exist: bool) -> tuple[str, str | None]:
    """Its name and revision. A run knows the commit that it began on, and where a base has moved to."""
    name, revision = adapter.settings.get("base_model_name_or_path") or "", adapter.settings.get("revision")
    recorded = Path(run.get("inputs", {}).get("weights", ""))
    if recorded.parent.name == "snapshots" and not Path(name).is_absolute():
        return name, recorded.name
    if not must_exist:  # it may itself be a result to come
        return name, None if Path(name).is_absolute() else revision
    # peft writes a relative path as it was given, from a working folder that was most likely above the adapter.
    places = [recorded, *(folder / name for folder in (Path.cwd(), *adapter.path.parents) if name)]
    if found := next((place for place in places if place.is_absolute() and (place / "config.json").is_file()), None):
        return str(found), None
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(
            f"The base of the adapter in {adapter.path} is missing: {name or 'it names none'}. "
            f"Say where it is: model=BASE model.adapter={adapter.path}"
        )
    return name, revision
