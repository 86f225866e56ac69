"""The folder of a run that was not given one."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from shardwise.config.schema import Config


def with_default_folder(config: Config, recipe: str, given: Mapping[str, Any]) -> Config:
    return config.replace({"run.dir": f"runs/{recipe}-{_learned_hash(config, given)}"})


def _learned_hash(config: Config, given: Mapping[str, Any]) -> str:
    """Keys left at their default are not covered, so that a key added later does not move anyone's run."""
    learned = {key: value for key, value in config.learned().items() if key in given}
    return hashlib.sha256(json.dumps(learned, sort_keys=True).encode()).hexdigest()[:8]
