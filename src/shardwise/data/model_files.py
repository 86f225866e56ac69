"""Reading a model folder's tokenizer and settings."""

from pathlib import Path
from typing import Any

from shardwise.errors import UserError
from shardwise.stored.tensors import read_model_json

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def load_tokenizer(folder: Path, template_file: str | None = None) -> Any:
    """The tokenizer, holding the template that `model.chat_template` names, if any."""
    from transformers import AutoTokenizer

    try:
        # Where mistral-common is installed, a tekken.json would give a tokenizer that has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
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
    paths = [path for path in (folder / "config.json", folder / "generation_config.json") if path.is_file()]
    return list(dict.fromkeys(token for path in paths for token in end_ids(read_model_json(path))))


def end_ids(settings: dict[str, Any]) -> list[int]:
    found = settings.get("eos_token_id")
    return [found] if isinstance(found, int) else found or []
