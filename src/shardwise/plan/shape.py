"""A model's dimensions, from a preset or its `config.json`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from shardwise.config.schema.learning import Method, Model
from shardwise.errors import UserError
from shardwise.hub import config_folder
from shardwise.plan.shipped import shipped_files
from shardwise.stored.quantisation import read_scheme
from shardwise.stored.tensors import EMBEDDING, HEAD, has_own_head

# What transformers takes for a key that config.json leaves out.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "mixtral": {"num_key_value_heads": 8, "max_position_embeddings": 131072},
}
SUPPORTED_MODEL_TYPES = tuple(_DEFAULTS)

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class ModelShape:
    model_type: str
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    tied: bool = False
    biased: tuple[str, ...] = ()  # the projections that have a bias
    window: int | None = None
    windowed_layers: int = 0
    experts: int = 0  # 0 for a dense model
    active_experts: int = 1
    dropout: bool = False  # in attention, or as noise on the router's input
    length_dependent_rope: bool = False
    positions: int | None = None  # the longest sequence that the model is made for

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qk_norm(self) -> bool:
        return self.model_type == "qwen3"

    @cached_property
    def projections(self) -> dict[str, tuple[int, int]]:
        """A layer's `nn.Linear` modules, as (inputs, outputs). Experts are stacked tensors, and not among them."""
        hidden, query, key, inner = self.hidden, self.query_width, self.key_width, self.intermediate
        attention = {"q_proj": (hidden, query), "k_proj": (hidden, key), "v_proj": (hidden, key)}
        mlp = {"gate_proj": (hidden, inner), "up_proj": (hidden, inner), "down_proj": (inner, hidden)}
        return attention | {"o_proj": (query, hidden)} | ({} if self.experts else mlp)

    @property
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the stock model, by name. A tied head goes by the embedding's."""
        hidden, inner, experts = self.hidden, self.intermediate, self.experts
        layer: dict[str, tuple[int, ...]] = {}
        for name, (inputs, outputs) in self.projections.items():
            module = f"{'self_attn' if name in ATTENTION_PROJECTIONS else 'mlp'}.{name}"
            layer[f"{module}.weight"] = (outputs, inputs)
            if name in self.biased:
                layer[f"{module}.bias"] = (outputs,)
        if self.qk_norm:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_dim,)
        if experts:
            layer["mlp.gate.weight"] = (experts, hidden)
            layer["mlp.experts.gate_up_proj"] = (experts, 2 * inner, hidden)
            layer["mlp.experts.down_proj"] = (experts, hidden, inner)
        layer["input_layernorm.weight"] = layer["post_attention_layernorm.weight"] = (hidden,)
        layers = {f"model.layers.{index}.{name}": size for index in range(self.layers) for name, size in layer.items()}
        head = {} if self.tied else {HEAD: (self.vocab, hidden)}
        return {EMBEDDING: (self.vocab, hidden), **layers, "model.norm.weight": (hidden,), **head}

    @cached_property
    def projection_parameters(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.projections.values())

    @property
    def expert_parameters(self) -> int:
        return 3 * self.hidden * self.intermediate

    @cached_property
    def layer_parameters(self) -> int:
        biases = sum(outputs for name, (_, outputs) in self.projections.items() if name in self.biased)
        norms = 2 * self.hidden + 2 * self.head_dim * self.qk_norm
        return self.projection_parameters + biases + norms + self.experts * (self.expert_parameters + self.hidden)

    @property
    def layer_products(self) -> int:
        """The weights of a layer that multiply each token."""
        routed = self.active_experts * self.expert_parameters + self.experts * self.hidden if self.experts else 0
        return self.projection_parameters + routed

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + (1 if self.tied else 2) * self.embedding_parameters + self.hidden

    @property
    def largest_layer_parameter(self) -> int:
        """Elements of a layer's largest tensor. Experts stack their gate and up projections in one."""
        return self.hidden * max(self.query_width, self.intermediate * max(1, 2 * self.experts))

    @property
    def largest_parameter(self) -> int:
        return max(self.embedding_parameters, self.largest_layer_parameter)

    def adapted(self, method: Method) -> dict[str, tuple[int, int]]:
        """The projections of a layer that get adapters."""
        return {name: size for name, size in self.projections.items() if method.adapters and name in method.targets}

    def layer_adapter_parameters(self, method: Method) -> int:
        return method.rank * sum(map(sum, self.adapted(method).values()))

    def trainable_parameters(self, method: Method) -> int:
        return self.layers * self.layer_adapter_parameters(method) if method.adapters else self.parameters


def model_shape(model: Model) -> ModelShape:
    if model.revision is None and model.name in _preset_shapes():
        return shape_from_config(_preset_shapes()[model.name], model.name)
    return folder_shape(config_folder(model), model.name)


def folder_shape(folder: Path, name: str) -> ModelShape:
    """Where the folder has the weights too, they decide whether the head is tied."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
        shape = shape_from_config(config, name)
        read_scheme(config, name)
    except KeyError as error:
        raise UserError(f"{path} has no {error.args[0]}. Use the config.json that came with the model.") from None
    except (ValueError, TypeError, AttributeError, OSError) as error:
        raise UserError(f"{path} is not a model's config ({error}). Use the one that came with the model.") from None
    return replace(shape, tied=False) if shape.tied and has_own_head(folder) else shape


def shape_from_config(config: Mapping[str, Any], name: str) -> ModelShape:
    """A missing key has the default that transformers gives it."""
    kind = config["model_type"]
    if kind not in SUPPORTED_MODEL_TYPES:
        raise UserError(
            f"model.name={name} is a {kind} model, which is not supported. "
            f"Choose one whose model_type is {', '.join(SUPPORTED_MODEL_TYPES)}."
        )
    config = {**_DEFAULTS[kind], **config}
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    vocab, hidden, intermediate, layers, heads = (int(config[key]) for key in sizes)
    if min(vocab, hidden, intermediate, layers, heads) < 1:
        raise ValueError("a size is below 1")
    window, windowed_layers = _sliding_window(config, layers)
    rope = _rope(config)
    return ModelShape(
        model_type=kind,
        vocab=vocab,
        hidden=hidden,
        intermediate=intermediate,
        layers=layers,
        heads=heads,
        kv_heads=int(config.get("num_key_value_heads") or heads),
        head_dim=int(config.get("head_dim") or hidden // heads),
        tied=bool(config.get("tie_word_embeddings")),
        biased=_biased(config),
        window=window,
        windowed_layers=windowed_layers,
        experts=int(config.get("num_experts", config.get("num_local_experts", 8))) if kind == "mixtral" else 0,
        active_experts=int(config.get("num_experts_per_tok", 2)) if kind == "mixtral" else 1,
        dropout=bool(config.get("attention_dropout") or config.get("router_jitter_noise")),
        length_dependent_rope="dynamic" in rope["rope_type"] or rope["rope_type"] == "longrope",
        positions=_positions(int(config["max_position_embeddings"]), rope),
    )


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Transformers 4 calls the settings `rope_scaling`, and its early releases call the type `type`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_type": rope.get("type", "default"), **rope}


def _positions(stated: int, rope: Mapping[str, Any]) -> int:
    """Other kinds of scaling, such as Llama 3's, state the length after it."""
    if rope["rope_type"] not in ("linear", "dynamic", "yarn"):
        return stated
    return max(stated, int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)))


def _biased(config: Mapping[str, Any]) -> tuple[str, ...]:
    kind = config["model_type"]
    if kind == "qwen2":
        return ("q_proj", "k_proj", "v_proj")
    attention = ATTENTION_PROJECTIONS if kind in ("llama", "qwen3") and config.get("attention_bias") else ()
    return attention + (("gate_proj", "up_proj", "down_proj") if kind == "llama" and config.get("mlp_bias") else ())


def _sliding_window(config: Mapping[str, Any], layers: int) -> tuple[int | None, int]:
    window, kind = config.get("sliding_window"), config["model_type"]
    if not window or kind == "llama" or (kind.startswith("qwen") and not config.get("use_sliding_window")):
        return None, 0
    if not kind.startswith("qwen"):
        return int(window), layers
    if kinds := config.get("layer_types"):
        return int(window), kinds.count("sliding_attention")
    return int(window), max(0, layers - config["max_window_layers"])


@cache
def _preset_shapes() -> dict[str, dict[str, Any]]:
    """By Hub id, for each preset's model and the base model that it was tuned from. A preset names any window."""
    shapes = {}
    for preset in shipped_files("model"):
        if shape := preset.get("shape"):
            shapes[preset["name"]] = shapes[shape.get("base_model", preset["name"])] = {"sliding_window": None} | shape
    return shapes
