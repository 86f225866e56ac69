"""The `Architecture` of a named model, from its preset or its files."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from shardwise.config.groups import shipped_files
from shardwise.config.schema.learning import Model
from shardwise.errors import UnrunnableError
from shardwise.spec.architecture import Architecture
from shardwise.spec.families import architecture_from
from shardwise.stored.hub import config_folder
from shardwise.stored.quantisation import read_scheme
from shardwise.stored.tensors import has_own_head


def model_architecture(model: Model) -> Architecture:
    if model.revision is None and model.name in _preset_shapes():
        return architecture_from(_preset_shapes()[model.name], model.name)
    return folder_architecture(config_folder(model), model.name)


def folder_architecture(folder: Path, name: str) -> Architecture:
    """Where the folder has the weights too, they decide whether the head is tied."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
        architecture = architecture_from(config, name)
        read_scheme(config, name)
    except KeyError as error:
        problem = f"has no {error.args[0]}. Use the config.json that came with the model."
        raise UnrunnableError(f"{path} {problem}") from None
    except (ValueError, TypeError, IndexError, AttributeError, OSError) as error:
        problem = f"is not a model's config ({error}). Use the one that came with the model."
        raise UnrunnableError(f"{path} {problem}") from None
    return replace(architecture, tied=architecture.tied and not has_own_head(folder, architecture.model_type))


@cache
def _preset_shapes() -> dict[str, dict[str, Any]]:
    """By Hub id, for each preset's model and the base model that it was tuned from. A preset names any window."""
    shapes = {}
    for preset in shipped_files("model"):
        if shape := preset.get("shape"):
            shapes[preset["name"]] = shapes[shape.get("base_model", preset["name"])] = {"sliding_window": None} | shape
    return shapes
