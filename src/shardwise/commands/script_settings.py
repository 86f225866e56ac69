"""The settings of a user's script. Of those that it decides itself, a typed one is refused and a recipe's is named."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from shardwise.config import Config
from shardwise.config.compose import compose_settings, parse_overrides
from shardwise.config.recipes import read_recipe
from shardwise.config.schema.types import path_problem
from shardwise.config.sweep import Sweep, Trial, compose_sweep
from shardwise.config.text import flatten, is_text, nest, shortened
from shardwise.errors import UserError
from shardwise.files import typed_path
from shardwise.run.folder import NO_MODEL
from shardwise.run.state import UserScript

log = logging.getLogger(__name__)

_HEEDED = re.compile(
    r"""
    (strategy|offload)(\..*)? | compute\.precision | parallel\.shard_group | run\.dir
    | cluster(\.(?!login_data_mib|cpu_partition).*)?
    | hardware(\.(name|memory_gib|bf16|host_gib|devices_per_node))?
    """,
    re.VERBOSE | re.DOTALL,
)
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


def compose_script(script: UserScript, recipe: str | None, overrides: Sequence[str]) -> Config:
    composed = _composed(script, recipe, overrides, is_sweep=False)
    assert isinstance(composed, Config)
    return composed


def compose_script_sweep(script: UserScript, recipe: str | None, overrides: Sequence[str]) -> Sweep:
    composed = _composed(script, recipe, overrides, is_sweep=True)
    assert isinstance(composed, Sweep)
    return composed


def heeded_settings(config: Config) -> dict[str, object]:
    return {key: value for key, value in config.settings().items() if _HEEDED.fullmatch(key)}


def _composed(script: UserScript, recipe: str | None, overrides: Sequence[str], is_sweep: bool) -> Config | Sweep:
    """The one use of composition. Rules across keys are left for later, when the keys that do not apply are gone."""
    read, typed = read_recipe(recipe), parse_overrides(overrides)
    # A key of no known section is left to composition, which names the nearest.
    _refuse(key for key in typed if key.split(".")[0] in Config.model_fields or key == "sweep.halving")
    if not is_sweep and (option := next((key for key in typed if key.startswith("sweep.")), None)):
        raise UserError(f"{option} is for a sweep. Add -m.")
    left_out = [key for key, value in read.settings.items() if value is not None and not _HEEDED.fullmatch(key)]
    is_named = (read.settings | typed).get("run.dir") is not None
    composed: Config | Sweep
    if is_sweep:
        spec = compose_sweep(recipe, overrides)
        varied = sorted(spec.trials[0].overrides)
        _refuse([*varied, *["sweep.halving"] * bool(spec.halving)])
        folder = spec.dir if is_named else _default_folder(script, varied)
        trials = [Trial(trial.overrides, _heeded(trial.config, folder / trial.name)) for trial in spec.trials]
        composed = replace(spec, dir=folder, trials=trials)
    else:
        kept = {key: value for key, value in read.settings.items() if key not in left_out}
        config = compose_settings(replace(read, settings=kept), typed)
        composed = _heeded(config, Path(str(config.run.dir)) if is_named else _default_folder(script))
        left_out += ["sweep"] if read.sweep else []
    if left_out:
        log.warning("These settings of %s do not apply to a script, and are left out: %s.", recipe, ", ".join(left_out))
    return composed


def _refuse(keys: Iterable[str]) -> None:
    if refused := [shortened(key) for key in keys if not _HEEDED.fullmatch(key)]:
        raise UserError(f"{', '.join(refused)} cannot apply to your own script. {_FOR_A_SCRIPT}")


def _heeded(config: Config, folder: Path) -> Config:
    """A job starts again only on request, since a script that does not resume would begin anew each time."""
    given = {
        key: value for key, value in flatten(config.model_dump(exclude_unset=True)).items() if _HEEDED.fullmatch(key)
    }
    return Config.model_validate(nest(NO_MODEL | {"cluster.max_requeues": 0} | given)).replace({"run.dir": str(folder)})


def _default_folder(script: UserScript, varied: Sequence[str] = ()) -> Path:
    """The path is taken relative, so that a project that has moved finds its runs."""
    identity = json.dumps([os.path.relpath(script.path, script.cwd), script.arguments, varied])
    name = f"{Path(script.path).stem[:50]}{'-sweep' if varied else ''}"
    return Path(script.cwd, "runs", f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")
