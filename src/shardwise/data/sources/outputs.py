"""What Shardwise wrote is not data, so that a folder holds the same data after a run as before it."""

import json
import re
from functools import cache
from pathlib import Path

from shardwise.assets import cache_folder
from shardwise.run.folder import OWN_NAMES

_MODEL_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|(tokenizer|special_tokens_map|added_tokens|tekken|chat_template)"
    r"\.(json|jinja)|vocab\.(json|txt)|merges\.txt|tokenizer\.model.*|.*\.safetensors(\.index\.json)?|README\.md"
)
_RECIPES_AND_REPORTS = (".yaml", ".yml", ".html")
_CACHE_ENTRY = re.compile(r"[0-9a-f]{20}(\..*)?|hub")
_DOCTOR = re.compile(r"doctor-\d{8}-\d{6}-[0-9a-f]{4}")


def sort_out(root: Path, names: list[Path]) -> tuple[list[Path], list[Path]]:
    """The user's files under `root`: those that stand free, and those that were put inside a run or a model."""
    is_run, is_model, tokens = cache(_is_run), cache(_is_model), cache_folder() / "data"
    free: list[Path] = []
    inside: list[Path] = []
    for name in names:
        path = root / name
        steps = [(root.joinpath(*name.parts[:depth]), part) for depth, part in enumerate(name.parts)]
        if (
            path.suffix.lower() in _RECIPES_AND_REPORTS
            or any(folder == tokens and _CACHE_ENTRY.fullmatch(part) for folder, part in steps)
            or any(_DOCTOR.fullmatch(part) or (part in OWN_NAMES and is_run(folder)) for folder, part in steps)
            or (_MODEL_FILE.fullmatch(path.name) and is_model(path.parent))
        ):
            continue
        (inside if any(is_run(folder) or is_model(folder) for folder, _ in steps[1:]) else free).append(name)
    return free, inside


def _is_run(folder: Path) -> bool:
    """Or a sweep. A file of the user's may have the same name."""
    for record, key in ((folder / "run.json", "learned"), (folder / "sweep.json", "trials")):
        try:
            if record.stat().st_size < 1 << 26 and {"format", key} <= json.loads(record.read_bytes()).keys():
                return True
        except (OSError, ValueError, AttributeError, RecursionError):
            if record.exists() and any((folder / name).exists() for name in ("config.yaml", "results.csv")):
                return True  # with a damaged record
    return False


def _is_model(folder: Path) -> bool:
    has_weights = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
    return has_weights or (folder / "adapter_config.json").exists() or (folder / "tokenizer_config.json").exists()
