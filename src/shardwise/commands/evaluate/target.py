"""What `shardwise evaluate` is to score: the run or model that it names, on which data, and where."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from shardwise.checkpoint.export import base_weights, check_start
from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.saved import best_step, kept_models, saved_model
from shardwise.commands.base_model import check_adapter
from shardwise.commands.chain import with_stand_in_model
from shardwise.commands.inputs import run_data, with_model_commit
from shardwise.commands.preflight import check_devices, check_targets
from shardwise.config import Config
from shardwise.config.compose import compose_settings
from shardwise.config.groups import SearchPath
from shardwise.config.overrides import DELETE, parse_overrides
from shardwise.config.peft import SETTINGS_FILE, is_adapter
from shardwise.config.recipes import Recipe
from shardwise.config.rules import check_rules
from shardwise.config.stages import awaited_result
from shardwise.data.dataset import Dataset
from shardwise.data.prepare import prepare_held_out
from shardwise.data.prepared import PreparedData
from shardwise.data.store import TokenStore
from shardwise.errors import UserError, not_one_run
from shardwise.evaluation.metrics import Metric
from shardwise.evaluation.order import Order, pinned_weights
from shardwise.evaluation.questions import make_questions
from shardwise.evaluation.task import Subject, Task
from shardwise.files import typed_path
from shardwise.hardware.target import with_target
from shardwise.launchers.slurm.partitions import on_cluster
from shardwise.run.folder import RunFolder
from shardwise.run.identity import file_fingerprints
from shardwise.spec.layout import Layout
from shardwise.spec.tables import PRECISIONS
from shardwise.stored import hub
from shardwise.stored.describe import folder_architecture, model_architecture
from shardwise.stored.tokenizer import TEMPLATE

log = logging.getLogger(__name__)

Settings = Mapping[str, Any]

_FOR_ANY = r"eval\.(generate|metric|max_new_tokens)|compute\.precision|(cluster|hardware|objective)(\..*)?"
_FOR_A_RUN = re.compile(rf"{_FOR_ANY}|data\.(?!(path|split|eval_fraction)\b).*")
_FOR_A_MODEL = re.compile(rf"{_FOR_ANY}|data\..*|model\.(?!name|new_tokens|balancing_loss).*|method|run\.dir")
_OF_A_LAYOUT = re.compile(r"(strategy|offload|parallel|compute)(\..*)?")


@contextmanager
def order_for(
    target: str, overrides: Sequence[str], step: int | None, best: bool, submit: bool, search: SearchPath
) -> Iterator[tuple[Config, Order]]:
    """A run's weights are there for as long as the block lasts."""
    typed, path = Recipe(search=search).spelled_out(parse_overrides(overrides)), typed_path(target)
    if RunFolder(path).is_sweep():
        raise not_one_run(target)
    if not RunFolder(path).exists():
        if best or step is not None:
            raise UserError(f"--best and --step choose among a run's models, and {target} is not a run folder.")
        if not (found := _in_a_run(path, typed)):
            yield _of_a_model(target, typed, submit, search)
            return
        path, step = found
    folder = RunFolder.existing(path)
    config = _of_a_run(folder, _own_config(folder), _usable(typed, _FOR_A_RUN), submit, search)
    step = best_step(folder, step) if best else step
    with ExitStack() as holding:
        weights: Checkpoint | Path | None = pinned_weights(folder.evaluations, step) if step else None
        if step != 0 and not weights:
            step, weights = holding.enter_context(saved_model(folder, step, best))
        base, state = base_weights(folder, config), folder.state()
        check_start(folder, config)
        if _names_data(folder, config, typed):
            data, store = prepare_held_out(config)
        else:
            data = run_data(folder)
            assert data.tokens.eval
            store = data.tokens.eval
        task = _task(config, (base, state.fingerprints | file_fingerprints(config)), data, store, folder.skeleton)
        tuned = Subject.of_step(step or 0, weights.path if isinstance(weights, Checkpoint) else weights)
        yield config, Order(task=task, tuned=tuned, metric=config.eval.used_metric)


def config_after(
    target: str, overrides: Sequence[str], step: int | None, best: bool, search: SearchPath, after: Path
) -> Config:
    """Of an evaluation that waits for a run. Everything is checked that does not need that run's weights."""
    if not (result := awaited_result(target, after)):
        with order_for(target, overrides, step, best, True, search) as (config, _):
            return config
    best = best or result.name == "best"
    folder, typed = RunFolder(result.parent), Recipe(search=search).spelled_out(parse_overrides(overrides))
    own = with_stand_in_model(with_model_commit(folder.config(), folder.state()))
    last = own.train.steps or (0 if folder.has_begun() else folder.state().total_steps)  # it may be about to grow
    if best and (step is not None or not own.data.holds_out):
        raise UserError("--best needs a run that holds data out, and no --step. Leave it out.")
    if step and 0 < last < step:
        raise UserError(f"--step {step} will never exist: {folder.path} has {last} steps.")
    config = _of_a_run(folder, own, _usable(typed, _FOR_A_RUN), True, search)
    if _names_data(folder, config, typed):
        prepare_held_out(config)
    return config


def _in_a_run(path: Path, typed: Settings) -> tuple[Path, int] | None:
    """The run and step of one of its folders. A whole model that is given data of its own is just a model."""
    run = next((folder for folder in map(RunFolder, path.parents[:2]) if folder.exists()), None)
    if not run or ((path / "config.json").is_file() and any(key.startswith("data.") for key in typed)):
        return None
    if path.parent == run.checkpoints and re.fullmatch(r"step-\d{8}", path.name):
        return run.path, Checkpoint(path).step
    best = run.best.read() if path == run.best.path else None
    steps = [best.step] if best else [step for step, model in kept_models(run).items() if model == path]
    steps += [int(found[1])] if (found := re.fullmatch(r"step-(\d+)", path.name)) else []
    return (run.path, steps[0]) if steps else None


def _usable(typed: Settings, heeded: re.Pattern[str]) -> Settings:
    """A key of no known section is left to composition: it is a variable, or a mistake."""
    keys = {key: key.removeprefix(DELETE) for key in typed}
    idle = [
        key for key, name in keys.items() if name.split(".")[0] in Config.model_fields and not heeded.fullmatch(name)
    ]
    for key in (keys[each] for each in idle):
        if _OF_A_LAYOUT.fullmatch(key):
            log.warning("%s is for training. An evaluation spreads the model over the devices by itself.", key)
        elif key.startswith("data."):
            raise UserError(f"{key} is the run's own. To score it on other data, name that with data.eval_path=FILE.")
        else:
            compose_settings(Recipe(), {key: typed.get(key)})  # refuses an unknown key
            raise UserError(f"{key} has no effect on an evaluation. Leave it out.")
    return {key: value for key, value in typed.items() if key not in idle}


def _own_config(folder: RunFolder) -> Config:
    own = with_model_commit(folder.config(), folder.state())
    is_local = Path(own.model.name).is_absolute()  # and may have moved
    return own.replace({"model.name": str(base_weights(folder, own))}) if is_local else own


def _of_a_run(folder: RunFolder, own: Config, typed: Settings, submit: bool, search: SearchPath) -> Config:
    """What it learned from, how it is scored, and its cluster if that is where this goes too."""
    same_place = submit and own.cluster.name != "local" and "cluster" not in typed
    kept = (
        ("cluster.", "hardware.")
        if same_place
        else ("cluster.setup", "cluster.env", "cluster.container", "cluster.python")
    )
    settings = own.learned() | {key: value for key, value in own.settings().items() if key.startswith(kept)}
    settings |= {"run.dir": str(folder.path), "cluster.nodes": 1, "eval.generate": own.eval.generate or None}
    if own.eval.used_metric or typed.keys() & {"eval.generate", "eval.metric"}:
        settings |= {
            "eval.metric": own.eval.used_metric or own.eval.metric,
            "eval.max_new_tokens": own.eval.max_new_tokens,
        }
    if own.hardware.is_cpu or own.compute.precision == "fp32":  # which 16 bits is left to the device
        settings["compute.precision"] = own.compute.precision
    if own.hardware.is_cpu:
        settings["hardware.name"] = "cpu"
    if any(key.startswith("data.eval_path") for key in typed):
        settings |= {"data.eval_path": None, "data.eval_fraction": 0, "data.eval_split": None}
        if own.model.chat_template and folder.skeleton.exists():
            settings["model.chat_template"] = str(folder.skeleton / TEMPLATE)
    elif not own.data.holds_out:
        raise UserError(f"{folder.path} holds no data out. Name some to score it on: data.eval_path=FILE.")
    if "objective" in typed:
        settings = {key: value for key, value in settings.items() if not key.startswith("objective.")}
    if "hardware" in typed:
        settings = {key: value for key, value in settings.items() if not key.startswith("hardware.")}
    return _placed(compose_settings(Recipe.of_values(settings, search), typed), submit)


def _names_data(folder: RunFolder, config: Config, typed: Settings) -> bool:
    """Otherwise the run's own held-out tokens are scored."""
    is_other_kind = config.objective.spec.rows != folder.config().objective.spec.rows
    names_data = is_other_kind or any(key.startswith("data.") for key in typed)
    if names_data and not config.data.eval_path:
        raise UserError(
            "The run's held-out rows are tokenised as it trained. For other settings, add data.eval_path=FILE."
        )
    return names_data


def _of_a_model(target: str, typed: Settings, submit: bool, search: SearchPath) -> tuple[Config, Order]:
    typed, path = _usable(typed, _FOR_A_MODEL), typed_path(target)
    adapts = is_adapter(path) or bool(typed.get("model.adapter"))
    if path.exists() and not adapts and not (path / "config.json").is_file():
        raise UserError(f"{target} is neither a run nor a model: it has no run.json, config.json or {SETTINGS_FILE}.")
    if (method := typed.get("method")) not in (None, "qlora", "lora" if adapts else "full"):
        raise UserError(f"method={method} has no effect on {target}. Leave it out, or give qlora for 4-bit weights.")
    config = compose_settings(Recipe.of_values({"model": target}, search, "evaluate"), typed)
    if not config.data.holds_out:
        raise UserError(
            f"Name the data to score {target} on: data.eval_path=FILE, or data.path with data.eval_fraction."
        )
    if config.data.path and config.data.eval_path:
        log.info("data.path is for training, so only data.eval_path is scored.")
    if RunFolder.of(config).exists():
        raise UserError(f"run.dir={config.run.dir} holds a run. Choose another folder for these scores.")
    config = _placed(config, submit)
    data, store = prepare_held_out(config)
    base = hub.weights_folder(config.model)
    check_targets(config, model := folder_architecture(base, config.model))
    check_adapter(config, base, model)
    fingerprints = file_fingerprints(config) | {"model": hub.weights_fingerprint(base)}
    task = _task(config, (base, fingerprints), data, store).model_copy(update={"is_of_adapter": adapts})
    tuned = Subject(name="adapter", weights=Path(config.model.adapter)) if config.model.adapter else None
    return config, Order(task=task, tuned=tuned, metric=config.eval.used_metric)


def _placed(config: Config, submit: bool) -> Config:
    """With its devices and its precision chosen. The rest of a layout is for training."""
    if problem := config.eval.problem(has_rewards=False):
        raise UserError(problem)
    if config.eval.used_metric:
        Metric(config.eval.used_metric)  # before anything slow
    if not submit and (config.cluster.nodes > 1 or config.cluster.name != "local"):
        raise UserError("These cluster settings are those of a SLURM job. Add --submit, or leave them out.")
    config = on_cluster(config) if submit else config
    check_devices(config, only_warn=False)
    config = with_target(config, model_architecture(config.model))
    precision, cluster = PRECISIONS[config.compute.precision], config.cluster
    config = config.with_layout(Layout(precision=precision, nodes=cluster.nodes, devices=int(cluster.devices)))
    check_rules(config)
    return config


def _task(
    config: Config,
    base: tuple[Path, Mapping[str, str]],
    data: PreparedData,
    store: TokenStore,
    skeleton: Path | None = None,
) -> Task:
    if config.objective.file:
        from shardwise.objectives.own import try_out

        try_out(config.objective, Dataset.held_out(config, store))
    tokenizer = data.folder / "tokenizer"
    return Task.of(
        config, base, store, make_questions(config, store, tokenizer, data.end_token_ids), tokenizer, skeleton
    )
