"""The settings of a user's script. Of those that it decides itself, a typed one is refused and a recipe's is named."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shardwise.config import Config
from shardwise.config.compose import compose_one
from shardwise.config.overrides import DELETE, parse_overrides
from shardwise.config.recipes import SWEEP, Recipe, Typed
from shardwise.config.schema.options import classify
from shardwise.config.schema.types import path_problem
from shardwise.config.sweep import Sweep, Trial, compose_sweep
from shardwise.config.text import flatten, is_text, nest, shortened
from shardwise.errors import UserError
from shardwise.files import typed_path
from shardwise.run.folder import NO_MODEL
from shardwise.run.state import UserScript
from shardwise.spec.options import DEEPSPEED

log = logging.getLogger(__name__)

_HEEDED = re.compile(
    r"""
    (strategy|offload)(\..*)? | compute\.precision | parallel\.shard_group | run\.dir
    | cluster(\.(?!login_data_mib|cpu_partition).*)?
    | hardware(\.(name|memory_gib|bf16|host_gib|devices_per_node))?
    """,
    re.VERBOSE | re.DOTALL,
)
_NO_MODEL = [f"{key}={value}" for key, value in NO_MODEL.items()]
_LEFT_TO_IT = "Set it there; for a plain loop's clipping, set cluster.env.ACCELERATE_GRADIENT_CLIPPING."
_FOR_A_SCRIPT = (
    "A script takes strategy, offload, cluster, hardware, compute.precision, parallel.shard_group and run.dir. "
    "Its own arguments go after `--`."
)


def user_script(script: str | os.PathLike[str], arguments: Iterable[object] = ()) -> UserScript:
    """As run from this folder."""
    if isinstance(arguments, str):
        raise UserError(f"The script's arguments must be a list, such as {arguments.split()}.")
    path, words = typed_path(os.fspath(script)), [str(argument) for argument in arguments]
    if problem := path_problem(path) or path_problem(Path.cwd()):
        raise UserError(f"SCRIPT cannot be used: {problem}.")
    if not path.is_file() or path.suffix in (".yaml", ".yml", ".sh", ".ipynb"):
        problem = "is not a Python file" if path.exists() else "does not exist"
        raise UserError(f"The script {path} {problem}. Write: shardwise launch SCRIPT.py [RECIPE] [key=value ...]")
    if odd := [word for word in words if not is_text(word)]:
        raise UserError(f"The script's argument {shortened(ascii(odd[0]))} holds a NUL or is not UTF-8. Retype it.")
    return UserScript(path=str(path), arguments=words, cwd=str(Path.cwd()))


def compose_script(script: UserScript, recipe: Recipe, overrides: Sequence[str]) -> Config:
    """Rules across keys are left for later, when the strategy is chosen."""
    recipe, typed = _for_a_script(recipe, overrides)
    if option := next((key for key in typed if key.startswith(SWEEP)), None):
        raise UserError(f"{option} is for a sweep. Add -m.")
    config, given = compose_one(recipe, [*overrides, *_NO_MODEL]), _given(recipe, typed)
    _name_left_out(recipe, [*given, "sweep"] if recipe.sweep(typed) else given, typed)
    return _heeded(config, Path(str(config.run.dir)) if "run.dir" in given else _default_folder(script))


def compose_script_sweep(script: UserScript, recipe: Recipe, overrides: Sequence[str]) -> Sweep:
    recipe, typed = _for_a_script(recipe, overrides)
    if "halving" in recipe.sweep({key: None for key in typed if key.startswith(DELETE)}):
        _refuse(["sweep.halving"])
    spec = compose_sweep(recipe, [*overrides, *_NO_MODEL])
    varied = sorted(spec.trials[0].overrides)
    _refuse(varied)
    given = _given(recipe, typed | spec.trials[0].overrides)
    _name_left_out(recipe, given, typed)
    folder = spec.dir if "run.dir" in given else _default_folder(script, varied)
    trials = [Trial(trial.overrides, _heeded(trial.config, folder / trial.name)) for trial in spec.trials]
    return replace(spec, dir=folder, trials=trials)


def heeded_settings(settings: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in settings.items() if _HEEDED.fullmatch(key)}


def _for_a_script(recipe: Recipe, overrides: Sequence[str]) -> tuple[Recipe, dict[str, str | None]]:
    typed = parse_overrides(overrides)
    _refuse(typed)
    return replace(recipe, heeded=_HEEDED), typed


def _name_left_out(recipe: Recipe, keys: Iterable[str], typed: Typed) -> None:
    origin = recipe.typed_as or "the chosen files"
    if left_out := ", ".join(key for key in keys if key not in typed and not _HEEDED.fullmatch(key)):
        log.warning("These settings of %s do not apply to a script, and are left out: %s.", origin, left_out)


def _given(recipe: Recipe, typed: Typed) -> list[str]:
    return [key for key, setting in recipe.written(typed).items() if setting.value is not None]


def _refuse(keys: Iterable[str]) -> None:
    """A key of no known section is left to composition: it is a lab's group, a variable or a mistake."""
    ours = [key for key in keys if key.split(".")[0] in Config.model_fields or key == "sweep.halving"]
    if refused := [shortened(key) for key in ours if not _HEEDED.fullmatch(key)]:
        raise UserError(f"{', '.join(refused)} cannot apply to your own script. {_FOR_A_SCRIPT}")
    for key in (key for key in ours if key.startswith(f"{DEEPSPEED}.")):
        verdict = classify(DEEPSPEED, key.removeprefix(f"{DEEPSPEED}."))
        if verdict.kind == "owned" and not _HEEDED.fullmatch(str(verdict.key)):
            raise UserError(f"{shortened(key)} is your script's to decide. {_LEFT_TO_IT}")


def _heeded(config: Config, folder: Path) -> Config:
    """A job starts again only on request, since a script that does not resume would begin anew each time."""
    given = heeded_settings(flatten(config.model_dump(exclude_unset=True)))
    return Config.model_validate(nest(NO_MODEL | {"cluster.max_requeues": 0} | given)).replace({"run.dir": str(folder)})


def _default_folder(script: UserScript, varied: Sequence[str] = ()) -> Path:
    """The path is taken relative, so that a project that has moved finds its runs."""
    identity = json.dumps([os.path.relpath(script.path, script.cwd), script.arguments, varied])
    name = f"{Path(script.path).stem[:50]}{'-sweep' if varied else ''}"
    return Path(script.cwd, "runs", f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")
