"""Reading a model folder's tokenizer and settings."""

from pathlib import Path
from typing import Any

from shardwise.config.schema.learning import Model
from shardwise.errors import UserError, first_line
from shardwise.stored.tensors import read_model_json

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATES = ("chat_template.json", "processor_config.json")  # a vision model may have its template only there


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def tokenizer_home(model: Model, base: Path) -> Path:
    """An adapter comes with the tokenizer that it was trained with, or else has its base's."""
    return Path(model.adapter) if model.adapter and has_tokenizer(Path(model.adapter)) else base


def tokenizer_of(model: Model, base: Path) -> Any:
    """The one that a new run trains with."""
    from transformers import AddedToken

    if not has_tokenizer(home := tokenizer_home(model, base)):
        raise UserError(
            f"model.name={model.name} has no tokenizer, so it can train only on rows of input_ids, and takes no "
            "model.new_tokens. Save its tokenizer into that folder."
        )
    beside_adapter = (
        [str(path) for path in Path(model.adapter).glob(TEMPLATE)] if model.adapter and home == base else []
    )
    tokenizer = load_tokenizer(home, model.chat_template or next(iter(beside_adapter), None))
    for token in model.new_tokens:
        if tokenizer.convert_tokens_to_ids(token) not in (None, tokenizer.unk_token_id) or token == tokenizer.unk_token:
            raise UserError(
                f"model.new_tokens has {token}, which the tokenizer has already. Leave it out. To train its rows "
                "beside adapters, add embed_tokens and lm_head to method.targets."
            )
        # The template's own markers are left out of an answer, and any other is part of it.
        tokenizer.add_tokens(AddedToken(token, normalized=False, special=token in str(tokenizer.chat_template or "")))
    return tokenizer


def load_tokenizer(folder: Path, template_file: str | None = None) -> Any:
    """The tokenizer, holding the template that `model.chat_template` names, if any."""
    from transformers import AutoTokenizer

    try:
        # Where mistral-common is installed, a tekken.json would give a tokenizer that has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # tokenizers raises the bare class
        raise UserError(f"The tokenizer in {folder} cannot be loaded: {first_line(error)}") from None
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


def configured_end_ids(folder: Path, adapter: str | None = None) -> list[int]:
    """The tokens that the model's own files say generation stops on."""
    folders = [folder, *([Path(adapter)] if adapter else [])]
    paths = [
        each / name for each in folders for name in ("config.json", "generation_config.json") if (each / name).is_file()
    ]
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
