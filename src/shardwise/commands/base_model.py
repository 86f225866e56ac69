"""The base model: what is checked before a launch, and what a run keeps of it."""

import logging
import shutil
from pathlib import Path
from typing import Any

from shardwise.config import Config
from shardwise.data.prepared import PreparedData
from shardwise.data.template import USE_PLAIN
from shardwise.errors import UserError
from shardwise.spec.architecture import Architecture
from shardwise.stored import hub
from shardwise.stored.cache import cached
from shardwise.stored.changes import changed
from shardwise.stored.describe import architecture_from, folder_architecture
from shardwise.stored.portable import carry_processor, carry_tokenizer, plain_config, write_json
from shardwise.stored.tensors import read_model_json, stored_tensors
from shardwise.stored.tokenizer import end_ids, tokenizer_home
from shardwise.stored.untrained import untrained_tokens

log = logging.getLogger(__name__)


def check_weights(config: Config, weights: Path, data: PreparedData | None) -> None:
    """`data` is None while a job has yet to tokenise it."""
    name = config.model.name
    model, settings = folder_architecture(weights, config.model), read_model_json(weights / "config.json")
    _check_tensors(config, weights, model, settings)
    check_adapter(config, weights, model)
    if config.model.config and config.method.adapters:
        log.warning(
            "An adapter's files have no place for model.config. Serve `shardwise export RUN --merge`, "
            "or give the base the same changes."
        )
    if settings.get("tie_word_embeddings") and not model.tied:
        log.warning(
            f"The config.json of {name} ties the head to the embedding, but the stored head differs. "
            "As in transformers, it is loaded untied."
        )
    if (weights / "adapter_config.json").is_file() and not config.model.adapter:
        log.warning(
            f"{name} also holds an adapter, which is not applied. If it should be, set model.adapter={weights}."
        )
    # The summary's longest example may since have been cut or dropped.
    longest = min(data.summary.longest, config.data.max_length) if data else config.data.max_length
    if model.has_position_table and model.positions and data and longest > model.positions:
        raise UserError(
            f"The longest example has {data.summary.longest} tokens, and {name} has a table of only {model.positions} "
            f"positions. Set data.max_length={model.positions}."
        )
    if model.positions and longest > model.positions:
        found = f" The longest example has {data.summary.longest} tokens." if data else ""
        log.warning(
            f"data.max_length={config.data.max_length} is beyond the {model.positions} positions of {name} "
            f"(max_position_embeddings, with any RoPE scaling).{found} "
            f"data.max_length={model.positions} keeps examples within them."
        )
    if data:
        warn_of_untrained_tokens(config, weights, model, data)
        _warn_of_lost_end_token(config, weights, data)


def _check_tensors(config: Config, weights: Path, model: Architecture, settings: dict[str, Any]) -> None:
    """It takes torch to follow transformers' renamings, so a folder that has passed is remembered."""

    def check() -> str:
        from shardwise.model.weights import ModelWeights

        try:
            ModelWeights(weights, model, config.model.trust_remote_code).check()
        except UserError as error:
            raise UserError(f"{error}{' model.config cannot change the shapes.' * bool(config.model.config)}") from None
        return "true"

    headers = {name: (tensor.dtype, tensor.shape, tensor.modified) for name, tensor in stored_tensors(weights).items()}
    cached([settings, headers, config.model.config], check)


def check_adapter(config: Config, weights: Path, model: Architecture) -> None:
    if config.model.adapter:
        from shardwise.model.stock import empty_model, read_stock_config
        from shardwise.model.stored_adapter import StoredAdapter

        stock = empty_model(read_stock_config(weights, config.model.trust_remote_code, model))
        StoredAdapter(Path(config.model.adapter), config.method, model, stock).check()


def warn_of_untrained_tokens(config: Config, weights: Path, model: Architecture, data: PreparedData) -> None:
    are_frozen = config.method.adapters and model.trained_tables(config.method) != model.tables
    if are_frozen and (tokens := untrained_tokens(weights, model, data.summary.special_tokens)):
        log.warning(
            f"{config.model.name} seems never to have learned {', '.join(tokens)}, and method={config.method.name} "
            "leaves embeddings untrained, so the model may never end a reply. "
            "Train them with method.targets=all,embed_tokens,lm_head, or use method=full, the model's instruct "
            f"version, or a template without those tokens: {USE_PLAIN}"
        )


def _warn_of_lost_end_token(config: Config, weights: Path, data: PreparedData) -> None:
    known = end_ids(_generation_settings(weights) or read_model_json(weights / "config.json"))
    used = data.summary.special_tokens
    lost = [used[token] for token in data.end_token_ids if token in used and token not in known]
    if lost and config.method.adapters:
        log.warning(
            f"{config.model.name} does not stop on {', '.join(lost)}, and peft and servers take that setting from the "
            "base model, not from an adapter. Serve `shardwise export RUN --merge`, or pass "
            "generation_config=GenerationConfig.from_pretrained(ADAPTER) to generate()."
        )


def write_skeleton(config: Config, data: PreparedData, skeleton: Path) -> None:
    """Copied into the run, so that exporting needs neither the Hub nor the cache."""
    base, tokenizer = hub.tokenizer_folder(config.model), data.folder / "tokenizer"
    skeleton.mkdir()
    if tokenizer.is_dir():
        shutil.copytree(tokenizer, skeleton, dirs_exist_ok=True)
        carry_tokenizer(tokenizer_home(config.model, base), skeleton)

    carry_processor(base, skeleton)
    for file in base.glob("*.py") if config.model.trust_remote_code else ():
        shutil.copyfile(file, skeleton / file.name)

    model = folder_architecture(base, config.model)
    settings = plain_config(changed(read_model_json(base / "config.json"), model.config_changes))
    as_stated = plain_config(changed(read_model_json(base / "config.json"), config.model.config))
    stated = architecture_from(as_stated, config.model.name, base if config.model.trust_remote_code else None)
    if stated.tied and not model.tied:
        for each in (settings, settings.get("text_config") or {}):
            each["tie_word_embeddings"] = False
    write_json(skeleton / "config.json", settings)

    generation = _generation_settings(Path(config.model.adapter or base)) or _generation_settings(base)
    generation.pop("_from_model_config", None)  # with it, config.json's end token would win
    generation["eos_token_id"] = list(dict.fromkeys([*data.end_token_ids, *end_ids(generation)])) or None
    write_json(skeleton / "generation_config.json", generation)


def _generation_settings(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_model_json(path) if path.is_file() else {}
