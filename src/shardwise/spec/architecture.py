"""What a model is made of, layer by layer. The planner counts it, and the engines find its parts by it."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from shardwise.spec.tables import ZERO_BUCKET, MethodSettings

Shapes = dict[str, tuple[int, ...]]

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class ModulePaths:
    """Where the stock model keeps its parts."""

    decoder: str = "model"
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    norm: str = "model.norm"
    rotary: str = "model.rotary_emb"
    attention: str = "self_attn"  # within a layer
    mlp: str = "mlp"

    @property
    def embedding_weight(self) -> str:
        return f"{self.embedding}.weight"


@dataclass(frozen=True)
class Projection:
    """An `nn.Linear` in a layer."""

    name: str
    block: Literal["attention", "mlp"]
    inputs: int
    outputs: int
    bias: bool = False
    ends_block: bool = False  # tensor parallelism splits it by rows, and the others by columns

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class Layer:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    projections: tuple[Projection, ...]  # in the order in which they run; experts are stacked tensors, and not here
    window: int | None = None
    qk_norm: bool = False
    experts: int = 0  # 0 for a dense layer
    active_experts: int = 1

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    @cached_property
    def projection_weights(self) -> int:
        return sum(projection.weights for projection in self.projections)

    @property
    def expert_weights(self) -> int:
        """Of one expert's gate, up and down matrices."""
        return 3 * self.hidden * self.intermediate

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.parameter_shapes(ModulePaths()).values()))

    @property
    def active_weights(self) -> int:
        """Those that multiply each token."""
        routed = self.active_experts * self.expert_weights + self.experts * self.hidden if self.experts else 0
        return self.projection_weights + routed

    @property
    def largest_parameter(self) -> int:
        """Its elements. Experts stack their gate and up projections in one tensor."""
        return self.hidden * max(self.query_width, self.intermediate * max(1, 2 * self.experts))

    def parameter_shapes(self, paths: ModulePaths) -> Shapes:
        shapes: Shapes = {}
        for projection in self.projections:
            module = f"{getattr(paths, projection.block)}.{projection.name}"
            shapes[f"{module}.weight"] = (projection.outputs, projection.inputs)
            if projection.bias:
                shapes[f"{module}.bias"] = (projection.outputs,)
        if self.qk_norm:
            shapes |= {f"{paths.attention}.{norm}.weight": (self.head_dim,) for norm in ("q_norm", "k_norm")}
        if self.experts:
            shapes[f"{paths.mlp}.gate.weight"] = (self.experts, self.hidden)
            shapes[f"{paths.mlp}.experts.gate_up_proj"] = (self.experts, 2 * self.intermediate, self.hidden)
            shapes[f"{paths.mlp}.experts.down_proj"] = (self.experts, self.hidden, self.intermediate)
        return shapes | {f"{norm}.weight": (self.hidden,) for norm in ("input_layernorm", "post_attention_layernorm")}

    def adapted(self, method: MethodSettings) -> list[Projection]:
        """The projections that get adapters."""
        return [projection for projection in self.projections if method.adapters and projection.name in method.targets]

    def adapter_parameters(self, method: MethodSettings) -> int:
        return method.rank * sum(projection.inputs + projection.outputs for projection in self.adapted(method))

    def kept_projections(self, tensor: int) -> list[Projection]:
        """Those whose product selective checkpointing keeps: every other one, of all but those split by rows."""
        return [projection for projection in self.projections if tensor == 1 or not projection.ends_block][::2]


def stored_whole(name: str, shape: tuple[int, ...]) -> Shapes:
    return {name: shape}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    vocab: int
    hidden: int
    layers: tuple[Layer, ...] = field(hash=False)  # hashing hundreds of them would slow the search down
    tied: bool = False
    dropout: bool = False  # in attention, or as noise on the router's input
    length_dependent_rope: bool = False
    positions: int | None = None  # the longest sequence that the model is made for
    paths: ModulePaths = field(default_factory=ModulePaths)
    # From a parameter's name and shape: the tensors in a Hugging Face file that, end to end, make it up.
    stored_parts: Callable[[str, tuple[int, ...]], Shapes] = stored_whole

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def layer(self) -> Layer:
        """The one that the planner counts. In the supported models, layers differ only in their windows."""
        return self.layers[0]

    @cached_property
    def windows(self) -> Counter[int | None]:
        """How many layers have each."""
        return Counter(layer.window for layer in self.layers)

    @property
    def parameter_shapes(self) -> Shapes:
        """Of the stock model, by name. A tied head goes by the embedding's."""
        table, paths = (self.vocab, self.hidden), self.paths
        layers = {
            f"{paths.layers}.{index}.{name}": shape
            for index, layer in enumerate(self.layers)
            for name, shape in layer.parameter_shapes(paths).items()
        }
        head = {} if self.tied else {HEAD: table}
        return {paths.embedding_weight: table, **layers, f"{paths.norm}.weight": (self.hidden,), **head}

    @cached_property
    def projections(self) -> dict[str, Projection]:
        """Of all layers, by their modules' paths."""
        return {
            f"{self.paths.layers}.{index}.{getattr(self.paths, projection.block)}.{projection.name}": projection
            for index, layer in enumerate(self.layers)
            for projection in layer.projections
        }

    def adapter_shapes(self, method: MethodSettings) -> Shapes:
        shapes: Shapes = {}
        for path, projection in self.projections.items():
            if projection.name in method.targets:
                shapes[f"{path}.lora_A.weight"] = (method.rank, projection.inputs)
                shapes[f"{path}.lora_B.weight"] = (projection.outputs, method.rank)
        return shapes

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    @cached_property
    def parameters(self) -> int:
        tables = self.embedding_parameters * (1 if self.tied else 2)
        return sum(layer.parameters for layer in self.layers) + tables + self.hidden

    @property
    def largest_parameter(self) -> int:
        return max(self.embedding_parameters, self.layer.largest_parameter)

    def trainable_parameters(self, method: MethodSettings) -> int:
        return self.depth * self.layer.adapter_parameters(method) if method.adapters else self.parameters


def zero_bucket(model: Architecture) -> int:
    """The elements in DeepSpeed's buckets, which a small model does not need at their full size."""
    return min(ZERO_BUCKET, model.largest_parameter)
