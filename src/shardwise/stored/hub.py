"""A model's name becomes a folder on this machine. Pickles are never fetched, and code only if it is trusted."""

import errno
import hashlib
import json
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardwise.config.schema.learning import Model
from shardwise.errors import UserError, first_line
from shardwise.stored.portable import PROCESSOR_FILES
from shardwise.stored.quantisation import USE_INSTEAD
from shardwise.stored.tensors import StoredTensor, has_weights, stored_tensors

COMMIT = re.compile(r"[0-9a-f]{40}")

_SAMPLE_BYTES = 4096

# By name, since `*.json` would also ask for files such as original/params.json, which a whole cache may lack.
_CONFIG = ["config.json", "adapter_config.json"]
_TOKENIZER = [
    *_CONFIG,
    *(
        "generation_config.json",
        "model.safetensors.index.json",
        "chat_template.j*",
        "additional_chat_templates/*.jinja",
    ),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *PROCESSOR_FILES,
]
_FILES = {"config": _CONFIG, "tokenizer": _TOKENIZER, "weights": [*_TOKENIZER, "model*.safetensors"]}


def config_folder(model: Model) -> Path:
    """A folder that holds at least `config.json`."""
    return _folder(model, "config")


def tokenizer_folder(model: Model) -> Path:
    """A folder that holds the model's config and, if it has one, its tokenizer."""
    return _folder(model, "tokenizer")


def weights_folder(model: Model) -> Path:
    """A folder that holds the whole model."""
    folder = _folder(model, "weights")
    if not any(folder.glob("model*.safetensors")):
        convert = "Load it with transformers, call save_pretrained(FOLDER), and set model.name=FOLDER."
        raise UserError(
            f"model.name={model.name} has no model*.safetensors weights. {_holds(model, folder) or convert}"
        )
    return folder


def weights_on_disk(model: Model) -> Path | None:
    """Like `weights_folder`, but None where that would have to download them."""
    if Path(model.name).is_absolute():
        return weights_folder(model)
    folder = tokenizer_folder(model)
    return folder if has_weights(folder) else None


def _folder(model: Model, files: str) -> Path:
    is_local = Path(model.name).is_absolute()
    folder = Path(model.name) if is_local else _from_hub(model, files)
    if is_local and folder.suffix == ".gguf":
        raise UserError(f"model.name={model.name} is a GGUF file, which cannot be read. {USE_INSTEAD}")
    if is_local and not folder.is_dir():
        raise UserError(f"model.name={model.name}: no such folder.")
    if not (folder / "config.json").is_file():
        hint = _holds(model, folder) or "Name a transformers model."
        raise UserError(f"model.name={model.name} has no config.json. {hint}")
    return folder


def _holds(model: Model, folder: Path) -> str | None:
    """What a folder or repository holds in place of a model, and what to do about it."""
    names = [path.name for path in folder.glob("*")]
    if "adapter_config.json" in names and not Path(model.name).is_absolute():
        return (
            f"It holds an adapter. To start from that, run `hf download {model.name} --local-dir FOLDER`, "
            "and set model=FOLDER."
        )
    if not Path(model.name).is_absolute():
        from huggingface_hub import errors, list_repo_files

        with suppress(errors.HTTPError, OSError):
            names = list_repo_files(model.name, revision=model.revision)
    if any(name.endswith(".gguf") for name in names):
        return f"It holds GGUF files, which cannot be read. {USE_INSTEAD}"
    return None


def _from_hub(model: Model, files: str) -> Path:
    """A commit never changes, so a whole copy of it serves even if the Hub has dropped it."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        return _download(model, files)
    except UserError:
        with suppress(errors.HFValidationError):
            config = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
            if COMMIT.fullmatch(model.revision or "") and isinstance(config, str) and has_weights(Path(config).parent):
                return Path(config).parent
        raise


@cache  # one command asks for the same files several times
def _download(model: Model, files: str) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    shows_progress = files == "weights" and sys.stderr.isatty() and not weights_on_disk(model)
    (enable_progress_bars if shows_progress else disable_progress_bars)()
    name, patterns = f"model.name={model.name}", _FILES[files] + (["*.py"] if model.trust_remote_code else [])
    try:
        return Path(snapshot_download(model.name, revision=model.revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{model.name}, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"model.revision={model.revision} does not exist for {model.name}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor a model on the Hub. Check the spelling; if private, run `hf auth login`."
        ) from None
    except (errors.HTTPError, errors.XetDownloadError, OSError, RuntimeError) as error:  # Xet raises the last
        if not isinstance(error, OSError):  # after a proxy's refusal, the library does not look in its cache
            with suppress(OSError):
                cached = snapshot_download(
                    model.name, revision=model.revision, allow_patterns=patterns, local_files_only=True
                )
                return Path(cached)
        raise UserError(
            f"{name} is not a folder, is not in the cache, and could not be downloaded ({first_line(error)}). "
            + _remedy(error)
        ) from None


def _remedy(error: BaseException) -> str:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    status = getattr(response, "status_code", None)
    if status == 429:
        return "The Hub is limiting your requests. Wait a few minutes; `hf auth login` raises the limit."
    if status in (401, 403, 404):
        return "Check the spelling and your access (`hf auth login`)."
    if status:
        return "The Hub has a fault. Try again later."
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return "Set HF_HOME to a folder with room that you can write to."
    if isinstance(error, FileNotFoundError):  # the Hub was never reached
        return "Check the spelling, or download it where there is a network."
    return "Check the network and any proxy, and repeat the command: whole files are not fetched again."


def weights_fingerprint(folder: Path) -> str:
    """Covers config.json and the start, middle and end of each tensor: reading all of a large model takes minutes."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        raise UserError(f"{folder / 'config.json'} is missing or damaged. Download or copy the model again.") from None
    settings = {key: value for key, value in config.items() if key not in ("transformers_version", "_name_or_path")}
    samples = {name: _sample(tensor) for name, tensor in stored_tensors(folder).items()}
    return hashlib.sha256(json.dumps([settings, samples], sort_keys=True).encode()).hexdigest()[:16]


def _sample(tensor: StoredTensor) -> str:
    size = min(_SAMPLE_BYTES, tensor.size)
    offsets = (0, (tensor.size - size) // 2, tensor.size - size)
    return hashlib.sha256(b"".join(tensor.read(offset, size) for offset in offsets)).hexdigest()
