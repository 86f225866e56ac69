"""The base model: what is checked before a launch, and what a run keeps of it."""

import json
import logging
import shutil
from pathlib import Path

from shardwise import hub
from shardwise.config import Config
from shardwise.data.chat import USE_PLAIN
from shardwise.data.prepare import PreparedData
from shardwise.data.untrained import untrained_tokens
from shardwise.files import drafted

log = logging.getLogger(__name__)


def check_weights(config: Config, weights: Path, data: PreparedData | None) -> None:
    """`data` is None while a job has yet to tokenise it."""
    if data and config.method.adapters and (tokens := untrained_tokens(weights, data.summary.special_tokens)):
        log.warning(
            f"{config.model.name} seems never to have learned {', '.join(tokens)}, and method={config.method.name} "
            "leaves embeddings untrained, so the model may never end a reply. "
            f"Use method=full, the model's instruct version, or a template without those tokens: {USE_PLAIN}"
        )


def write_skeleton(config: Config, data: PreparedData, skeleton: Path) -> None:
    """Copied into the run, so that exporting needs neither the Hub nor the cache."""
    base, tokenizer = hub.tokenizer_folder(config.model), data.folder / "tokenizer"
    with drafted(skeleton) as draft:
        shutil.copytree(tokenizer, draft) if tokenizer.is_dir() else draft.mkdir()
        shutil.copyfile(base / "config.json", draft / "config.json")

        source = base / "generation_config.json"
        generation = json.loads(source.read_bytes()) if source.is_file() else {}
        own = generation.get("eos_token_id")
        end_tokens = [*data.end_token_ids, *(own if isinstance(own, list) else [] if own is None else [own])]
        generation.pop("_from_model_config", None)  # with it, config.json's end token would win
        generation["eos_token_id"] = list(dict.fromkeys(end_tokens)) or None
        (draft / "generation_config.json").write_text(json.dumps(generation, indent=2))
