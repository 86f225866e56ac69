"""Whether a command means the run that its folder already holds."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from shardwise.config import Config
from shardwise.config.peft import SETTINGS_FILE, WEIGHTS_FILE
from shardwise.config.schema import is_entry, schema_fields
from shardwise.errors import UserError
from shardwise.files import digest
from shardwise.run.paths import local_paths, map_paths, moved_along
from shardwise.run.state import RunState
from shardwise.spec.tables import PRECISIONS

_LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens")

# These say where something is. The fingerprints tell whether it is still the same thing, so files may move.
_DATA_KEYS = ("data.path", "data.eval_path", "data.revision", "model.chat_template")
_MODEL_KEYS = ("model.name", "model.revision", "model.adapter")
LOCATION_KEYS = (*_DATA_KEYS, *_MODEL_KEYS)


def check_same_settings(state: RunState, config: Config) -> None:
    differences = _differences(state, config.learned())
    before = str(state.learned.get("objective.name"))
    if config.objective.file and before.endswith(config.objective.name.replace(config.objective.file, ".py")):
        differences.pop("objective.name", None)  # its file has a fingerprint too
    problems = [line for key, line in differences.items() if key not in (*_LENGTH_KEYS, *LOCATION_KEYS)]
    if bool(state.learned.get("train.tokens")) != bool(config.train.tokens):
        problems.append(f"{differences['train.tokens']}; with a budget of tokens, each step has other examples")
    _refuse(config, problems)


def check_same_inputs(state: RunState, config: Config, fingerprints: dict[str, str], total_steps: int) -> None:
    differences, problems = _differences(state, config.learned()), []

    def lines(keys: Collection[str]) -> list[str]:
        return [line for key, line in differences.items() if key in keys]

    same = {name: state.fingerprints[name] == now for name, now in fingerprints.items() if name in state.fingerprints}
    if not same.get("data", True):
        if same.get("sources"):
            problems.append("this version tokenises the same files differently, and the run's own tokens are gone")
        elif same.get("train", differences.keys() & set(LOCATION_KEYS) == {"data.eval_path"}):
            problems.append("the held-out data differs, so the evaluation losses could not be compared")
        else:
            upgrade = "" if "sources" in same else ", or the version that began the run read these files differently"
            problems.append(
                f"the training tokens differ: the data, the tokenizer or the chat template has changed{upgrade}"
            )
        problems += lines(_DATA_KEYS)
    if not same.get("model", True):
        problems += ["the base model's weights or config.json differ", *lines(_MODEL_KEYS)]
    if not same.get("adapter", True) or ("adapter" in state.fingerprints) != bool(config.model.adapter):
        problems += ["the adapter that it starts from differs", *lines(["model.adapter"])]
    if not same.get("objective", True):
        problems.append(f"the objective's file, {config.objective.file}, has changed")
    if not problems and total_steps < state.total_steps:
        problems += [f"it has {state.total_steps} steps, not {total_steps}; a run can be made longer but not shorter"]
        problems += lines(_LENGTH_KEYS)
    _refuse(config, problems)


def file_fingerprints(config: Config) -> dict[str, str]:
    """Of a user's own objective, and of the adapter that the run starts from."""
    adapter, objective = config.model.adapter, config.objective.file
    try:
        found = {"objective": digest([Path(objective)])} if objective else {}
        return found | (
            {"adapter": digest(Path(adapter, name) for name in (WEIGHTS_FILE, SETTINGS_FILE))} if adapter else {}
        )
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename}: {error.strerror}. Put it back, or name its new place."
        ) from None


def starting_point(config: Config, fingerprints: Mapping[str, str]) -> list[Any]:
    """All that decides what the model computes before its first update."""
    model, precision = config.model, PRECISIONS[config.compute.precision].compute
    changes = [fingerprints.get("adapter"), model.config, model.new_tokens]
    return [fingerprints["model"], config.method.spec.quantised, precision, *(changes if any(changes) else ())]


def changed_keys(state: RunState, config: Config, old: Path, new: Path) -> set[str]:
    """The learned settings that differ. A path that went from `old` to `new` along with the run does not."""
    recorded = local_paths(state.learned)
    learned = map_paths(config.learned(), lambda path: path if path in recorded else moved_along(path, new, old))
    return set(_differences(state, learned))


def skipped_steps(state: RunState, config: Config, done: int) -> list[int]:
    """Those up to step `done` are as they were. For the rest, `run.skip_steps` replaces what was given before."""
    asked = state.skipped_steps if config.run.skip_steps is None else config.run.skip_steps
    return sorted({step for step in state.skipped_steps if step <= done} | {step for step in asked if step > done})


def check_skipped_steps(state: RunState, config: Config, done: int, total_steps: int) -> None:
    skipped = skipped_steps(state, config, done)
    for step in config.run.skip_steps or ():
        if step not in skipped:
            raise UserError(
                f"run.skip_steps has {step}, but the run has made that step's update, and saved step {done}. "
                "Leave it out, or start again with --fresh."
            )
        if step > total_steps:
            raise UserError(f"run.skip_steps has {step}, but the run has only {total_steps} steps. Leave it out.")
    if len(skipped) >= total_steps:
        raise UserError(f"run.skip_steps names all {total_steps} steps, so nothing would be learned. Name fewer.")


def _differences(state: RunState, learned: Mapping[str, Any]) -> dict[str, str]:
    # A key that did not exist when the run began had its default.
    before = {key: field.default for key, field in schema_fields()} | state.learned
    learned = dict.fromkeys(filter(is_entry, state.learned)) | dict(learned)  # one that is gone has changed too
    return {key: f"{key}: {before.get(key)} -> {value}" for key, value in learned.items() if before.get(key) != value}


def _refuse(config: Config, problems: list[str]) -> None:
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise UserError(
            f"{config.run.dir} holds a run that learns something else:{listed}\n"
            "Undo the change to resume it, choose another run.dir, or add --fresh to move it aside and start again."
        )
