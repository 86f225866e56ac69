"""Reading a model folder's tokenizer and settings."""

from pathlib import Path
from typing import Any

from shardwise.errors import UserError
from shardwise.stored.tensors import read_model_json

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
PROCESSOR_TEMPLATES = ("chat_template.json", "processor_config.json")  # a vision model may have its template only there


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
    elif not tokenizer.chat_template:
        tokenizer.chat_template = _processor_template(folder)
    return tokenizer


def _processor_template(folder: Path) -> str | dict[str, str] | None:
    for path in (folder / name for name in PROCESSOR_TEMPLATES):
        if not path.is_file() or not (found := read_model_json(path).get("chat_template")):
            continue
        if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
            found = {entry.get("name"): entry.get("template") for entry in found}
        if not all(isinstance(source, str) for source in (found.values() if isinstance(found, dict) else [found])):
            raise UserError(f"The chat_template in {path} is not text. Mend it, or set model.chat_template=FILE.")
        return found
    return None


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
    found = [level.get("eos_token_id") for level in (settings, _text_settings(settings))]
    return list(dict.fromkeys(token for ids in found for token in ([ids] if isinstance(ids, int) else ids or [])))


def vocabulary_size(folder: Path) -> int | None:
    settings = read_model_json(folder / "config.json")
    return _text_settings(settings).get("vocab_size") or settings.get("vocab_size")


def _text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of the language model inside a vision model."""
    inner = settings.get("text_config")
    return inner if isinstance(inner, dict) else {}
