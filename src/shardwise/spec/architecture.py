"""What a model is made of, layer by layer, and what it can do. `admission/` derives it from the stock model."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from shardwise.spec.tables import EMBEDDING, EXPERTS, HEAD, LLAMA_TARGETS, MethodSettings

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Block = Literal["attention", "mixer", "mlp"]  # a mixer is recurrent or convolutional
Packing = Literal["shared", "packed", "single"]  # best first
MemorySaving = Literal["full", "selective", "offload_activations", "mlp_tiles"]
Feature = Literal["tensor", "context", "pipeline", MemorySaving, "compile", "fused_norm", "balancing_loss"]


@dataclass(frozen=True)
class ModulePaths:
    """Where the stock model keeps its parts."""

    decoder: str = "model"
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    norm: str = "model.norm"  # the last one; empty if there is none
    head: str = "lm_head"

    @property
    def embedding_weight(self) -> str:
        return f"{self.embedding}.weight"

    @property
    def head_weight(self) -> str:
        return f"{self.head}.weight"


@dataclass(frozen=True)
class Projection:
    """A linear layer, or one of the matrices that each expert has."""

    path: str  # within its layer
    block: Block
    inputs: int
    outputs: int
    ends_block: bool = False
    is_transposed: bool = False  # stored as [inputs, outputs]
    is_adaptable: bool = True
    is_quantisable: bool = True  # only its own module reads the weight
    split: Literal["inputs", "outputs"] | None = None  # by tensor parallelism
    is_gathered: bool = False  # after the split, so what follows is done on every rank

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs

    def is_named(self, target: str) -> bool:
        return self.is_adaptable and f".{self.path}".endswith(f".{target}")


@dataclass(frozen=True)
class Layer:
    hidden: int
    shapes: Shapes = field(hash=False)  # of its parameters
    projections: tuple[Projection, ...]  # in the order in which they run
    frozen: tuple[str, ...] = ()  # parameters that text gives no gradient
    norms: int = 2  # of the hidden state's width
    mlp_tensors: float = 3  # of its width, that autograd keeps between the products
    heads: int = 0  # 0 for a layer without attention
    kv_heads: int = 0
    head_dim: int = 0
    window: int | None = None
    qk_norm: bool = False
    has_cap_or_sinks: bool = False
    experts: int = 0
    active_experts: int = 0
    expert_matrices: tuple[Projection, ...] = ()
    mixers: tuple[str, ...] = ()  # modules other than attention in which tokens meet
    mixer_bytes: dict[int, float] = field(default_factory=dict, hash=False)  # kept for a token, by a number's bytes
    irregular: tuple[str, ...] = ()  # modules that reach into their parts' weights, or do not always run them all

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def has_latent_attention(self) -> bool:
        """Queries or keys pass through a narrower projection first."""
        return any(
            each.block == "attention" and not each.ends_block and each.inputs != self.hidden
            for each in self.projections
        )

    @cached_property
    def intermediate(self) -> int:
        """The width of the MLP, without any routed experts."""
        return sum(each.inputs for each in self.projections if each.block == "mlp" and each.ends_block)

    @cached_property
    def tiled_blocks(self) -> tuple[str, ...]:
        """The modules that can run in tiles: each MLP, and the experts without their router."""
        ends = [each for each in self.projections if each.block == "mlp" and each.ends_block]
        owners = (each.path.rpartition(".")[0] for each in (*ends, *self.expert_matrices))
        return tuple(dict.fromkeys(filter(None, owners)))

    @cached_property
    def expert_width(self) -> int:
        return self.expert_matrices[-1].inputs if self.experts else 0

    @cached_property
    def expert_weights(self) -> int:
        """Of one expert's matrices."""
        return sum(matrix.weights for matrix in self.expert_matrices)

    @cached_property
    def quantised_weights(self) -> int:
        """Those that QLoRA holds in 4 bits."""
        return sum(each.weights for each in self.projections if each.is_quantisable)

    @cached_property
    def split_weights(self) -> int:
        return sum(each.weights for each in self.projections if each.split)

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def active_weights(self) -> int:
        """Those that multiply each token."""
        router = self.experts * self.hidden
        return sum(each.weights for each in self.projections) + self.active_experts * self.expert_weights + router

    @cached_property
    def largest_parameter(self) -> int:
        return max(map(math.prod, self.shapes.values()), default=0)

    def adapted(self, method: MethodSettings) -> list[Projection]:
        """The projections that get adapters. All seven of Llama's names together stand for every model's own."""
        if not method.adapters:
            return []
        if set(LLAMA_TARGETS) <= set(method.targets):
            return [each for each in self.projections if each.is_adaptable]
        return [each for each in self.projections if any(map(each.is_named, method.targets))]

    def adapted_experts(self, method: MethodSettings) -> tuple[Projection, ...]:
        return self.expert_matrices if method.adapters and EXPERTS in method.targets else ()

    def adapter_shapes(self, method: MethodSettings) -> Shapes:
        """The experts' adapters lie side by side, as in peft."""
        ranks = dict.fromkeys(self.adapted(method), method.rank)
        ranks |= dict.fromkeys(self.adapted_experts(method), method.rank * self.experts)
        shapes: Shapes = {}
        for projection, rank in ranks.items():
            shapes[f"{projection.path}.lora_A.weight"] = (rank, projection.inputs)
            shapes[f"{projection.path}.lora_B.weight"] = (projection.outputs, rank)
        return shapes

    def adapter_parameters(self, method: MethodSettings) -> int:
        return self._adapter_weights(method, self.experts)

    def active_adapter_weights(self, method: MethodSettings) -> int:
        """Those that each token needs."""
        return self._adapter_weights(method, self.active_experts)

    def kept_projections(self, tensor: int) -> list[Projection]:
        """Those whose product selective checkpointing keeps: every other one, of all but those split by rows."""
        return [each for each in self.projections if tensor == 1 or each.split != "inputs"][::2]

    def _adapter_weights(self, method: MethodSettings, experts: int) -> int:
        dense = sum(each.inputs + each.outputs for each in self.adapted(method))
        routed = sum(each.inputs + each.outputs for each in self.adapted_experts(method))
        return method.rank * (dense + experts * routed)


@dataclass(frozen=True)
class Architecture:
    """Of the text part alone, where a model has others. Large fields are not hashed, for the search's sake."""

    model_type: str
    vocab: int
    hidden: int
    kinds: tuple[Layer, ...] = field(hash=False)  # the distinct layers
    order: tuple[int, ...] = field(hash=False)  # each layer's kind
    outside: Shapes = field(hash=False)  # the parameters that are in no layer
    paths: ModulePaths = field(default_factory=ModulePaths)
    ties: dict[str, str] = field(default_factory=dict, hash=False)  # a parameter's second name, and its first
    frozen_outside: tuple[str, ...] = ()
    stored_names: dict[str, str] = field(default_factory=dict, hash=False)  # of the embedding and head, in the files
    towers: tuple[str, ...] = ()  # modules for images or sound, which are not loaded
    has_untrained_tensors: bool = False  # its files may hold some, which an export copies
    dropout: bool = False  # or any other noise in training
    length_dependent_rope: bool = False
    positions: int | None = None  # the longest sequence that the model is made for
    has_position_table: bool = False  # so that a longer one cannot run

    # What the run's settings make of the model in its files.
    config_changes: dict[str, Any] = field(default_factory=dict, hash=False)
    new_tokens: tuple[int, ...] = ()  # whose rows start from the mean
    # What its twin has shown.
    packing: Packing = "shared"
    packing_reason: str = ""  # why not the next better one
    stock_attention: str = "eager"  # the quickest of transformers' own that is right
    has_plain_head: bool = True  # a matrix, with at most a bias, a scale and a cap, so that ours can stand in
    obstacles: dict[Feature, str] = field(default_factory=dict, hash=False)

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(self.kinds[kind] for kind in self.order)

    @property
    def depth(self) -> int:
        return len(self.order)

    @cached_property
    def layer_shares(self) -> list[tuple[Layer, float]]:
        """The kinds that differ in more than their window, the largest first, each with its share of the layers."""
        counts = Counter(replace(layer, window=None) for layer in self.layers)
        return [(kind, counts[kind] / self.depth) for kind in sorted(counts, key=lambda kind: -kind.parameters)]

    @cached_property
    def attention_widths(self) -> Counter[int | None]:
        """By window: the summed widths of the layers' queries."""
        widths = Counter[int | None]()
        for layer in self.layers:
            widths[layer.window] += layer.query_width
        return widths

    @property
    def has_experts(self) -> bool:
        return any(kind.experts for kind in self.kinds)

    @property
    def has_mixers(self) -> bool:
        return any(kind.mixers for kind in self.kinds)

    @property
    def has_cap_or_sinks(self) -> bool:
        return any(kind.has_cap_or_sinks for kind in self.kinds)

    @property
    def tied(self) -> bool:
        return self.paths.head_weight in self.ties

    def untied(self) -> Self:
        """With a head of its own."""
        if not self.tied:
            return self
        head, ties = self.paths.head_weight, dict(self.ties)
        return replace(self, outside=self.outside | {head: self.outside[ties.pop(head)]}, ties=ties)

    @property
    def tables(self) -> Shapes:
        """The parameters with a row for each token: the embedding's, and the head's."""
        names = self.paths.embedding_weight, self.paths.head_weight, f"{self.paths.head}.bias"
        return {name: self.outside[name] for name in names if name in self.outside}

    def with_vocab(self, vocab: int) -> Self:
        tables = {name: (vocab, *shape[1:]) for name, shape in self.tables.items()}
        return replace(self, vocab=vocab, outside=self.outside | tables)

    def trained_tables(self, method: MethodSettings) -> Shapes:
        """Those that are trained whole beside adapters. Either target names a tied pair."""
        targets = {EMBEDDING, HEAD} & set(method.targets) if method.adapters else set()
        has_embedding = EMBEDDING in targets or (self.tied and HEAD in targets)
        return {
            name: shape
            for name, shape in self.tables.items()
            if (has_embedding if name == self.paths.embedding_weight else self.trains_head(method) and method.adapters)
        }

    def trains_head(self, method: MethodSettings) -> bool:
        return not method.adapters or HEAD in method.targets or (self.tied and EMBEDDING in method.targets)

    def named_layers(self) -> dict[str, Layer]:
        """By their modules' paths."""
        return {f"{self.paths.layers}.{index}": layer for index, layer in enumerate(self.layers)}

    @property
    def parameter_shapes(self) -> Shapes:
        """Of the stock model, by name. A tied head goes by the embedding's."""
        layers = self.named_layers().items()
        return self.outside | {f"{at}.{name}": shape for at, layer in layers for name, shape in layer.shapes.items()}

    @property
    def frozen(self) -> set[str]:
        """The parameters that no method trains."""
        layers = self.named_layers().items()
        return {*self.frozen_outside, *(f"{at}.{name}" for at, layer in layers for name in layer.frozen)}

    @cached_property
    def projections(self) -> dict[str, Projection]:
        """Of all layers, by their modules' paths."""
        return {f"{at}.{each.path}": each for at, layer in self.named_layers().items() for each in layer.projections}

    def adapted(self, method: MethodSettings) -> dict[str, Projection]:
        """Of all layers, with the experts' matrices, by their paths."""
        return {
            f"{at}.{each.path}": each
            for at, layer in self.named_layers().items()
            for each in (*layer.adapted(method), *layer.adapted_experts(method))
        }

    def adapter_shapes(self, method: MethodSettings) -> Shapes:
        layers = self.named_layers().items()
        return {f"{at}.{name}": shape for at, layer in layers for name, shape in layer.adapter_shapes(method).items()}

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    @cached_property
    def outside_parameters(self) -> int:
        return sum(map(math.prod, self.outside.values()))

    @cached_property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers) + self.outside_parameters

    @cached_property
    def active_layer_weights(self) -> int:
        return sum(layer.active_weights for layer in self.layers)

    @cached_property
    def largest_parameter(self) -> int:
        return max(*map(math.prod, self.outside.values()), *(kind.largest_parameter for kind in self.kinds))

    def trainable_parameters(self, method: MethodSettings) -> int:
        if method.adapters:
            adapters = sum(kind.adapter_parameters(method) * self.order.count(i) for i, kind in enumerate(self.kinds))
            return adapters + sum(map(math.prod, self.trained_tables(method).values()))
        return self.parameters - self._frozen_parameters

    @cached_property
    def _frozen_parameters(self) -> int:
        shapes = self.parameter_shapes
        return sum(math.prod(shapes[name]) for name in self.frozen)
