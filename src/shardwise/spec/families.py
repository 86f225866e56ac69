"""The supported families of models, and how a `config.json` of each becomes an `Architecture`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardwise.errors import UnrunnableError
from shardwise.spec.architecture import Architecture, Layer, ModulePaths, Projection, Shapes, stored_whole

Settings = Mapping[str, Any]  # a config.json

_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
LORA_TARGETS = (*_ATTENTION, *_MLP)


def _llama_biases(settings: Settings) -> tuple[str, ...]:
    return _attention_biases(settings) + (_MLP if settings.get("mlp_bias") else ())


def _attention_biases(settings: Settings) -> tuple[str, ...]:
    return _ATTENTION if settings.get("attention_bias") else ()


def _qwen_has_window(settings: Settings, layer: int) -> bool:
    if not settings.get("use_sliding_window"):
        return False
    kinds = settings.get("layer_types")
    return kinds[layer] == "sliding_attention" if kinds else layer >= settings["max_window_layers"]


def _mixtral_parts(name: str, shape: tuple[int, ...]) -> Shapes:
    """Its files have a tensor for each matrix of each expert."""
    block, is_expert, matrix = name.partition(".mlp.experts.")
    if not is_expert:
        return {name.replace(".mlp.gate.", ".block_sparse_moe.gate."): shape}
    experts, rows, columns = shape
    parts = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}[matrix]
    return {
        f"{block}.block_sparse_moe.experts.{expert}.{part}.weight": (rows // len(parts), columns)
        for expert in range(experts)
        for part in parts
    }


@dataclass(frozen=True)
class Family:
    defaults: Settings  # what transformers takes for a key that config.json leaves out
    biased: Callable[[Settings], tuple[str, ...]] = lambda settings: ()
    has_window: Callable[[Settings, int], bool] = lambda settings, layer: True  # if the config gives one
    qk_norm: bool = False
    has_experts: bool = False
    paths: ModulePaths = field(default_factory=ModulePaths)
    stored_parts: Callable[[str, tuple[int, ...]], Shapes] = stored_whole


_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, _llama_biases, has_window=lambda settings, layer: False),
    "mistral": Family(_MISTRAL | {"sliding_window": 4096}),
    "qwen2": Family(_QWEN, lambda settings: ("q_proj", "k_proj", "v_proj"), _qwen_has_window),
    "qwen3": Family(_QWEN | {"head_dim": 128}, _attention_biases, _qwen_has_window, qk_norm=True),
    "mixtral": Family(
        _MISTRAL | {"num_local_experts": 8, "num_experts_per_tok": 2}, has_experts=True, stored_parts=_mixtral_parts
    ),
}


def architecture_from(settings: Settings, name: str) -> Architecture:
    """`name` is the model's, for the message if it is refused."""
    if not (family := FAMILIES.get(kind := settings["model_type"])):
        raise UnrunnableError(
            f"model.name={name} is a {kind} model, which is not supported. "
            f"Choose one whose model_type is {', '.join(FAMILIES)}."
        )
    settings = {**family.defaults, **settings}
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    vocab, hidden, intermediate, depth, heads = (int(settings[key]) for key in sizes)
    if min(vocab, hidden, intermediate, depth, heads) < 1:
        raise ValueError("a size is below 1")
    layer, rope = _layer(settings, family, hidden, intermediate, heads), _rope(settings)
    windowed = replace(layer, window=int(settings["sliding_window"])) if settings.get("sliding_window") else layer
    return Architecture(
        model_type=kind,
        vocab=vocab,
        hidden=hidden,
        layers=tuple(windowed if family.has_window(settings, index) else layer for index in range(depth)),
        tied=bool(settings.get("tie_word_embeddings")),
        dropout=bool(settings.get("attention_dropout") or settings.get("router_jitter_noise")),
        length_dependent_rope="dynamic" in rope["rope_type"] or rope["rope_type"] == "longrope",
        positions=_positions(int(settings["max_position_embeddings"]), rope),
        paths=family.paths,
        stored_parts=family.stored_parts,
    )


def _layer(settings: Settings, family: Family, hidden: int, intermediate: int, heads: int) -> Layer:
    kv_heads = int(settings.get("num_key_value_heads") or heads)
    head_dim = int(settings.get("head_dim") or hidden // heads)
    attention = [
        Projection("q_proj", "attention", hidden, heads * head_dim),
        Projection("k_proj", "attention", hidden, kv_heads * head_dim),
        Projection("v_proj", "attention", hidden, kv_heads * head_dim),
        Projection("o_proj", "attention", heads * head_dim, hidden, ends_block=True),
    ]
    mlp = [
        Projection("gate_proj", "mlp", hidden, intermediate),
        Projection("up_proj", "mlp", hidden, intermediate),
        Projection("down_proj", "mlp", intermediate, hidden, ends_block=True),
    ]
    linears = attention if family.has_experts else attention + mlp
    projections = tuple(replace(each, bias=each.name in family.biased(settings)) for each in linears)
    layer = Layer(hidden, heads, kv_heads, head_dim, intermediate, projections, qk_norm=family.qk_norm)
    if not family.has_experts:
        return layer
    experts = int(settings.get("num_experts", settings["num_local_experts"]))
    return replace(layer, experts=experts, active_experts=int(settings["num_experts_per_tok"]))


def _rope(settings: Settings) -> dict[str, Any]:
    """Transformers 4 calls the settings `rope_scaling`, and its early releases call the type `type`."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    return {"rope_type": rope.get("type", "default"), **rope}


def _positions(stated: int, rope: Mapping[str, Any]) -> int:
    """Other kinds of scaling, such as Llama 3's, state the length after it."""
    if rope["rope_type"] not in ("linear", "dynamic", "yarn"):
        return stated
    return max(stated, int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)))
