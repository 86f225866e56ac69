"""A draft keeps what works together, and is then composed as any recipe is."""

import os

from shardwise.config import Config, compose
from shardwise.config.documents import Document
from shardwise.config.recipes import Recipe
from shardwise.config.rules import conflict
from shardwise.config.schema import is_entry, schema_fields
from shardwise.config.text import flatten, parse_yaml
from shardwise.errors import UserError
from shardwise.files import typed_path
from shardwise.importers.draft import Draft
from shardwise.importers.render import recipe_text


def reconcile(draft: Draft) -> None:
    _drop_the_idle(draft)
    _keep_what_fits(draft)
    if not {"model", "model.name"} & draft.settings.keys():
        draft.edits.append("model: none is named. Set a preset, a Hub id or a folder.")
    if "data.path" not in draft.settings:
        draft.edits.append("data.path: no data is named. Set a file, a folder or a Hub id.")
    if draft.value("cluster.nodes", 1) > 1:
        draft.edits.append("cluster: several nodes need cluster=slurm, or a site's profile.")
    if (folder := draft.value("run.dir")) and os.path.lexists(typed_path(folder)):
        draft.edits.append(f"run.dir: {folder} exists, and may hold the other tool's output. Name a new folder.")
    _compose(draft)


def _compose(draft: Draft) -> None:
    """From its text, which is what the user will give."""
    try:
        compose(Recipe(document=Document.of(flatten(parse_yaml(recipe_text(draft)) or {}))))
    except UserError as error:
        draft.edits.append(str(error))


def _drop_the_idle(draft: Draft) -> None:
    """What the other tool did not heed either."""
    has, objective = draft.settings.__contains__, draft.value("objective", "sft")
    reasons: list[tuple[bool, str | tuple[str, ...], str]] = [
        (draft.value("method", "full") == "full", "method.", "no adapters are trained"),
        (has("model.adapter"), ("method.rank", "method.alpha", "method.targets"), "the adapter has its own"),
        (objective != "sft", "method.dropout", "a preference loss has no dropout, there as here"),
        (objective == "sft", "objective.", "it is for preference training"),
        (has("train.steps"), "train.epochs", "the number of steps wins over it"),
        (has("optim.warmup_steps"), "optim.warmup_ratio", "the number of warm-up steps wins over it"),
        (has("data.eval_path"), "data.eval_fraction", "held-out data is named"),
        (not has("data.eval_path") and not has("data.eval_fraction"), "eval.", "no data is held out"),
        (draft.value("offload") != "nvme", "offload.path", "nothing goes to a disk"),
    ]
    for is_idle, prefixes, reason in reasons:
        for name in [name for name in draft.settings if is_idle and name.startswith(prefixes)]:
            draft.drop(name, reason)


def _keep_what_fits(draft: Draft) -> None:
    """Settings join one at a time, so the rules name the one that cannot. What is learned goes first, and stays."""
    config = compose()
    order = [key for key, _ in schema_fields()]

    def place(name: str) -> int:
        return next(index for index, key in enumerate(order) if f"{_key(name)}.".startswith(f"{key}."))

    draft.settings = {name: draft.settings[name] for name in sorted(draft.settings, key=place)}
    first = ("objective", "method", "offload.path", "hardware", "cluster.nodes", "cluster.devices")
    for name in sorted(draft.settings, key=lambda name: (name not in first) + is_entry(name)):
        config = _with(config, draft, name)


def _with(config: Config, draft: Draft, name: str) -> Config:
    setting, problem = draft.settings[name], None
    if name.startswith("strategy.") and config.strategy.name == "auto":
        draft.reject(name, "it tunes a strategy that is not used")
        return config
    try:
        changed = config.replace({_key(name): setting.value})
        problem = conflict(changed)
        if not problem and is_entry(name) and changed.compute.precision == "auto":  # on most GPUs that becomes bf16
            problem = conflict(changed.replace({"compute.precision": "bf16"}))
    except UserError as error:
        if not is_entry(name):  # an entry may be right there and not here, as an engine's option
            cause = f"cannot be used. It gives {error}"
            raise (setting.keys[-1].error(cause) if setting.keys else UserError(f"{setting.note} {cause}")) from None
        problem = str(error)
    if not problem:
        return changed
    if not setting.keys:
        draft.warn(f"{name}={setting.value} ({setting.note}) is left out: {problem}")
    draft.reject(name, problem.removesuffix("."))
    return config


def _key(name: str) -> str:
    """A group's choice is its `name`."""
    return name if "." in name else f"{name}.name"
