"""A PEFT adapter's folder: whether it is plain LoRA, and what it was made with. Only its headers are read."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from shardwise.errors import UserError
from shardwise.spec.tables import EMBEDDING, EXPERTS, HEAD

SETTINGS_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MERGE_IT = "Merge it with peft's merge_and_unload(), and name the merged model."

# Any other setting that is switched on makes something else of an adapter than a scaled product.
_PLAIN = re.compile(
    r"r|lora_(alpha|dropout)|(rank|alpha|layers)_pattern|use_rslora|(target|exclude)_modules|target_parameters"
    r"|layers_to_transform|modules_to_save|ensure_weight_tying|fan_in_fan_out|base_model_name_or_path|revision"
    r"|peft_version|inference_mode|auto_mapping|megatron_core|qalora_group_size|eva_config|runtime_config"
    r"|unsloth_\w+"
)
# The other ways to initialise one change the base's weights too.
_PLAIN_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}
_HEADS = (HEAD, "embed_out", "output")


def is_adapter(folder: Path) -> bool:
    """Some tools save the base's config.json beside one."""
    return (folder / SETTINGS_FILE).is_file() and not any(folder.glob("model*.safetensors"))


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    settings: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]  # by the names in its file

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_dir():
            raise UserError(f"The adapter is not in {path}: no such folder. If it has moved, name its new place.")
        try:
            settings = json.loads((path / SETTINGS_FILE).read_bytes())
            _check_plain(path, settings)
            with safe_open(path / WEIGHTS_FILE, "np") as file:
                shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except (OSError, ValueError, AttributeError, SafetensorError) as error:
            raise UserError(f"The adapter in {path} cannot be read ({error}). Copy or save it again.") from None
        return cls(path, settings, shapes)

    @property
    def rank(self) -> int:
        """The largest of any layer."""
        return max([self.settings["r"], *(self.settings.get("rank_pattern") or {}).values()])

    def scale(self, module: str = "", rank: int | None = None) -> float:
        """Of that module's product; by default, of one that no pattern names."""
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        rank = rank or self.settings["r"]
        return next(alphas, self.settings["lora_alpha"]) / (rank**0.5 if self.settings.get("use_rslora") else rank)

    @property
    def targets(self) -> list[str]:
        """From its tensors, since its settings may choose layers by a pattern."""
        named = [name for name in self.settings.get("target_modules") or [] if "." in name[1:]]
        found = set()
        for module, is_table in ((module_of(name), self._is_table(name)) for name in self.shapes):
            leaf = module.rpartition(".")[2]
            if is_table:
                found.add(HEAD if leaf in _HEADS else EMBEDDING)
            elif self.settings.get("target_parameters") and leaf == EXPERTS:
                found.add(EXPERTS)
            else:
                found.add(next((name for name in named if module.endswith(f".{name}")), leaf))
        return sorted(found)

    @property
    def vocab(self) -> int | None:
        """The rows of the embedding or the head, if it holds a whole one."""
        whole = (shape for name, shape in self.shapes.items() if self._is_table(name) and ".lora_" not in name)
        return next((shape[0] for shape in whole if len(shape) == 2), None)

    @staticmethod
    def _is_table(name: str) -> bool:
        return not re.search(r"\.\d+\.", name)  # it is in no layer


def module_of(name: str) -> str:
    """The path of the module that a tensor in an adapter's file belongs to."""
    return re.sub(r"(\.base_layer)*\.(lora_.*|weight|bias)$", "", name.removeprefix("base_model.model."))


def _check_plain(path: Path, settings: dict[str, Any]) -> None:
    odd = [key for key in ("peft_type", "r", "lora_alpha") if not settings.get(key)]
    odd += [
        k
        for k, value in settings.items()
        if value and value not in _PLAIN_VALUES.get(k, ()) and not _PLAIN.fullmatch(k)
    ]
    if odd := sorted(odd, key=lambda key: key != "peft_type"):
        raise UserError(f"{path} is not a plain LoRA adapter: its {odd[0]} is {settings.get(odd[0])}. {MERGE_IT}")
    if not (path / WEIGHTS_FILE).is_file():
        raise UserError(f"{path} has no {WEIGHTS_FILE}. Load it with peft, and call save_pretrained(FOLDER).")
