"""`model=RUN` and `model=ADAPTER_FOLDER` become the settings that they stand for: a base, and what lies on it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.config.peft import AdapterFolder, is_adapter
from shardwise.config.schema import Config
from shardwise.errors import UserError

Settings = dict[str, Any]


def stage_settings(config: Config, given: Mapping[str, Any]) -> Settings:
    """Those to lay over what was `given`. Without a method there, an adapter is trained on as it was made."""
    start, adapter = Path(config.model.name), config.model.adapter
    if start.is_absolute() and os.path.isdir(start):  # noqa: PTH112 (pathlib raises on a long name)
        start = _model_of(start)
        if is_adapter(start) and adapter:
            raise UserError(f"model={config.model.name} and model.adapter both name an adapter. Keep one.")
        adapter = str(start) if is_adapter(start) else adapter
    if not adapter:
        return {} if str(start) == config.model.name or not start.is_absolute() else {"model.name": str(start)}
    if "method.rank" in given and not Path(adapter).exists():
        return {}  # as in the config.yaml of a run that has moved, which will find it
    folder = AdapterFolder.read(Path(adapter))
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
        settled["model.name"], inherited["model.revision"] = _base_of(folder, run)
    return {key: value for key, value in inherited.items() if given.get(key) is None} | settled


def _model_of(folder: Path) -> Path:
    """A run's result; any other folder as it is."""
    if (folder / "sweep.json").is_file():
        raise UserError(f"model={folder} is a sweep. Name one of its trials; `shardwise status` ranks them.")
    if not (state := _state(folder)) or (folder / "config.json").is_file():
        return folder
    if state.get("user_script"):
        raise UserError(f"model={folder} is a run of your own script. Name the folder where that saved its model.")
    if not (folder / "model").is_dir():
        raise UserError(
            f"model={folder} is a run that has not finished: it is at step {state.get('step')} of "
            f"{state['total_steps']}. Finish it, or name the folder that `shardwise export {folder}` writes."
        )
    return folder / "model"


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
    return _state(adapter.parent) if adapter.name in ("model", "best") else {}


def _base_of(adapter: AdapterFolder, run: Settings) -> tuple[str, str | None]:
    """Its name and revision. A run knows the commit that it began on, and where a base has moved to."""
    name, revision = adapter.settings.get("base_model_name_or_path") or "", adapter.settings.get("revision")
    recorded = Path(run.get("inputs", {}).get("weights", ""))
    if recorded.parent.name == "snapshots" and not Path(name).is_absolute():
        return name, recorded.name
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
