"""An adapter in peft's files: the names that its tensors have there, and their values for a run that starts from it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.config.peft import MERGE_IT, WEIGHTS_FILE, AdapterFolder
from shardwise.config.schema.learning import Method
from shardwise.errors import UserError
from shardwise.model.adapters import merged, peft_names
from shardwise.model.names import StoredNames
from shardwise.model.stock import decoder_in_causal_class
from shardwise.model.tensorfiles import TensorFiles
from shardwise.spec.architecture import Architecture
from shardwise.spec.tables import EXPERTS, TABLES

_PREFIX = "base_model.model."
_HALVES = ("lora_A.weight", "lora_B.weight")


def file_names(method: Method, model: Architecture, stock: Any) -> dict[str, str]:
    """Each trained parameter by the names that it is written under."""
    stored, names = StoredNames(stock), peft_names(model, method)
    modules = {name: name.partition(".lora_")[0] for name in names}
    written = {names[name].replace(path, stored.for_peft(path) or path): name for name, path in modules.items()}
    tables = model.trained_tables(method)
    written |= {
        _PREFIX + name: first for name in (*tables, *model.ties) if (first := model.ties.get(name, name)) in tables
    }
    if decoder := decoder_in_causal_class(stock.config):  # on that class, peft would find no weights, and go on
        written |= {stored.replace(model.paths.decoder, decoder, 1): name for stored, name in written.items()}
    return written


class StoredAdapter:
    """Under adapters it is trained on, as the first ranks of the run's own. In full, it is merged into the weights."""

    def __init__(self, path: Path, method: Method, model: Architecture, stock: Any) -> None:
        self._folder, self._method, self._model = AdapterFolder.read(path), method, model
        self._files = TensorFiles([path / WEIGHTS_FILE])
        experts = [EXPERTS] if EXPERTS in self._folder.targets else []
        anything = Method(name="lora", targets=["all", *experts, *TABLES])
        self._projections = model.adapted(anything)
        known = file_names(anything, model, stock) | {
            stored: name for name, stored in peft_names(model, anything).items()
        }
        for table in (model.paths.embedding, model.paths.head):  # where peft has put an adapter on it
            for half, own in zip(_HALVES, ("lora_embedding_A", "lora_embedding_B"), strict=True):
                known |= {f"{_PREFIX}{table}.{name}": f"{table}.{half}" for name in (half, own)}
        self._stored: dict[str, list[str]] = {}  # by our names
        for stored in self._files:
            if not (name := known.get(stored) or known.get(stored.replace(".base_layer.", "."))):
                raise self._refusal(f"holds {stored}, which is no part of plain LoRA on its base")
            self._stored.setdefault(name, []).append(stored)

    def check(self) -> None:
        """Whether it belongs to this base, and the run's method can hold all of it."""
        model, method = self._model, self._method
        adapted = model.adapted(method)
        for name, stored in self._stored.items():
            path, shape = name.partition(".lora_")[0], self._files.shapes[stored[0]]
            if name in model.tables or path not in self._projections:
                self._check_table(name, stored)
                is_trained = (name if name == path else f"{path}.weight") in model.trained_tables(method)
            else:
                projection, is_trained = self._projections[path], path in adapted
                width, wanted = (shape[-1], projection.inputs) if ".lora_A" in name else (shape[0], projection.outputs)
                if width != wanted or not all(f"{path}.{half}" in self._stored for half in _HALVES):
                    raise UserError(f"The adapter in {self._folder.path} is not of this base: see its {stored[0]}.")
            if method.adapters and not is_trained:
                raise self._too_narrow(f"method.targets leaves out {path}", "targets")
        if method.adapters and method.rank < self._folder.rank:
            raise self._too_narrow(f"method.rank={method.rank} is below its rank of {self._folder.rank}", "rank")

    def half(self, name: str, fresh: Tensor) -> Tensor:
        """`fresh`, with the stored half in its first ranks. The product stays the same at the run's own scale."""
        if name not in self._stored:
            return fresh
        stored, rank = self._get(name).float(), self._method.rank
        if ".lora_A" in name:
            stored = stored.view(len(fresh) // rank, -1, fresh.shape[1])  # by expert
            fresh.view(len(stored), rank, -1)[:, : stored.shape[1]] = stored
            return fresh
        stored = stored.view(len(fresh), -1, fresh.shape[1] // rank)
        scale = self._folder.scale(name.partition(".lora_")[0], stored.shape[1]) * rank / self._method.lora_alpha
        fresh.view(len(fresh), rank, -1)[:, : stored.shape[1]] = stored * scale
        return fresh

    def applied(self, name: str, base: Tensor) -> Tensor:
        """One of the model's own parameters: a table that is stored whole, or a weight with its adapter merged."""
        value, path = self._get(name) if name in self._stored else base, name.removesuffix(".weight")
        if f"{path}.{_HALVES[0]}" not in self._stored or (self._method.adapters and path in self._projections):
            return value
        down, up = (self._get(f"{path}.{half}").float() for half in _HALVES)
        is_transposed = (
            self._projections[path].is_transposed if path in self._projections else path == self._model.paths.embedding
        )
        scale = self._folder.scale(path, len(down) // (len(value) if value.ndim == 3 else 1))
        return merged(value.float(), down, up, scale, is_transposed)

    def _get(self, name: str) -> Tensor:
        return self._files[self._stored[name][0]]

    def _check_table(self, name: str, stored: list[str]) -> None:
        if name in self._model.tables and self._files.shapes[stored[0]][1:] != self._model.tables[name][1:]:
            raise UserError(f"The adapter in {self._folder.path} is not of this base: see its {stored[0]}.")
        if not self._model.tied or name.endswith(".bias"):
            return
        is_one = len(stored) > 1 or self._folder.settings.get("ensure_weight_tying")
        if (
            ".lora_" in name
            or not is_one
            or not all(torch.equal(self._get(name), self._files[each]) for each in stored)
        ):
            raise self._refusal("gives the embedding and the head different values, and in its base they are tied")

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"The adapter in {self._folder.path} {problem}. {MERGE_IT}")

    def _too_narrow(self, problem: str, key: str) -> UserError:
        return UserError(
            f"The run trains on the adapter in {self._folder.path}, and {problem}. Leave method.{key} out. "
            "For new adapters, start from a merged model, as `shardwise export RUN --merge` writes."
        )
