"""The folder of a run that was not given one."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.config.schema import Config


def with_default_folder(config: Config, recipe: str, given: Mapping[str, Any]) -> Config:
    return config.replace({"run.dir": f"runs/{recipe}-{_learned_hash(config, given)}"})


def namesakes(folder: Path) -> list[Path]:
    """For a default folder, of a run or a sweep: those beside it whose names differ in the hash alone."""
    if folder.parent != Path.cwd() / "runs" or not (match := re.fullmatch(r"(.*-)[0-9a-f]{8}", folder.name, re.DOTALL)):
        return []
    pattern = re.compile(re.escape(match[1]) + "[0-9a-f]{8}")
    return sorted(path for path in folder.parent.glob("*") if pattern.fullmatch(path.name))


def _learned_hash(config: Config, given: Mapping[str, Any]) -> str:
    """Keys left at their default are not covered, so that a key added later does not move anyone's run."""
    named = {".".join(key.split(".")[:parts]) for key in given for parts in (2, 3)}  # data.path.weight names data.path
    learned = {key: value for key, value in config.learned().items() if key in named}
    return hashlib.sha256(json.dumps(learned, sort_keys=True).encode()).hexdigest()[:8]
