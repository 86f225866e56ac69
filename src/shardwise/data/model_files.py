"""Reading a model folder's tokenizer and settings."""

import json
from pathlib import Path
from typing import Any

from shardwise.errors import UserError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def load_tokenizer(folder: Path, template_file: str | None = None) -> Any:
    """The tokenizer, holding the template that `model.chat_template` names, if any."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises the bare class
        raise UserError(f"The tokenizer in {folder} cannot be loaded: {str(error).strip().splitlines()[0]}") from None
    if template_file:
        tokenizer.chat_template = read_template(template_file)
    return tokenizer


def read_template(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "not UTF-8 text")
        raise UserError(f"model.chat_template={path}: {reason}. Name a Jinja file.") from None


def configured_end_ids(folder: Path) -> list[int]:
    """The tokens that the model's own files say generation stops on."""
    ids: list[int] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        found = read_model_json(path).get("eos_token_id") if path.is_file() else None
        ids += [found] if isinstance(found, int) else found or []
    return list(dict.fromkeys(ids))


def read_model_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error}). Download or save the model again.") from None
