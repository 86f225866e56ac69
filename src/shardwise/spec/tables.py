"""What each strategy, offload, precision, method and objective means. Every other package reads these."""

from dataclasses import dataclass
from typing import Literal, Protocol


@dataclass(frozen=True)
class StrategySpec:
    name: str
    engine: Literal["ddp", "deepspeed", "mesh"]
    stage: int  # ZeRO's, or the one that an FSDP mode corresponds to
    is_hybrid: bool = False  # shards within a group, and replicates between groups
    is_for_auto: bool = True  # the others do what ddp does, more slowly
    compiles: bool = True

    @property
    def is_deepspeed(self) -> bool:
        return self.engine == "deepspeed"

    @property
    def is_mesh(self) -> bool:
        """Only these do tensor, context and pipeline parallelism."""
        return self.engine == "mesh"


@dataclass(frozen=True)
class PrecisionSpec:
    name: str
    compute: str  # torch's dtype for matrix products and frozen weights
    master: str  # for trained weights, their gradients and Adam's moments
    is_scaled: bool = False  # small gradients would vanish in `compute`, so the loss is multiplied by a scale

    @property
    def compute_bytes(self) -> int:
        return DTYPE_BYTES[self.compute]

    @property
    def master_bytes(self) -> int:
        return DTYPE_BYTES[self.master]

    @property
    def is_16_bit(self) -> bool:
        return self.compute_bytes == 2

    @property
    def is_mixed(self) -> bool:
        return self.compute != self.master


@dataclass(frozen=True)
class MethodSpec:
    name: str
    adapters: bool = False  # are trained, and the model's own weights are frozen
    quantised: bool = False  # the frozen projections are held in 4 bits
    package: str | None = None  # an optional one that it needs


# What a row has to hold: replies to imitate, a better and a worse one, one with a verdict, or whichever it has.
RowKind = Literal["replies", "pairs", "verdicts", "any"]


@dataclass(frozen=True)
class ObjectiveSpec:
    name: str
    rows: RowKind
    learning_rates: tuple[float, float]  # the default of `optim.lr`: in full, and with adapters
    keys: tuple[str, ...] = ()  # of the `objective` section, that it heeds
    has_reference: bool = False  # compares with the model that the run starts from
    learns_prompt: bool = False  # of the chosen side
    has_mismatches: bool = False  # also scores each prompt with another example's reply

    @property
    def is_supervised(self) -> bool:
        """Any other weighs a sequence by how likely its example's sequences turn out to be."""
        return self.rows == "replies"


class MethodSettings(Protocol):
    """The config's `method` section, as far as it decides what is trained."""

    @property
    def adapters(self) -> bool: ...
    @property
    def rank(self) -> int: ...
    @property
    def targets(self) -> list[str]: ...


DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
FP32_BYTES = DTYPE_BYTES["float32"]

STRATEGIES = {
    row.name: row
    for row in (
        StrategySpec("ddp", "ddp", stage=0),
        StrategySpec("zero0", "deepspeed", stage=0, is_for_auto=False),
        StrategySpec("zero1", "deepspeed", stage=1),
        StrategySpec("zero2", "deepspeed", stage=2),
        StrategySpec("zero3", "deepspeed", stage=3, compiles=False),
        StrategySpec("fsdp_full_shard", "mesh", stage=3),
        StrategySpec("fsdp_shard_grad_op", "mesh", stage=2),
        StrategySpec("fsdp_no_shard", "mesh", stage=0, is_for_auto=False),
        StrategySpec("fsdp_hybrid_shard", "mesh", stage=3, is_hybrid=True),
    )
}

# The strategies that can do each offload, the usual choice first. The offloads go from the mildest to the strongest.
OFFLOAD_STRATEGIES = {
    "cpu_optimizer": ("zero2", "zero1", "zero3"),
    "cpu": ("zero3", *(name for name, row in STRATEGIES.items() if row.is_mesh)),
    "nvme": ("zero3",),
}

PRECISIONS = {
    row.name: row
    for row in (
        PrecisionSpec("fp32", compute="float32", master="float32"),
        PrecisionSpec("bf16", compute="bfloat16", master="float32"),
        PrecisionSpec("pure_bf16", compute="bfloat16", master="bfloat16"),
        PrecisionSpec("fp16", compute="float16", master="float32", is_scaled=True),
    )
}

BEYOND_FP16 = (
    "This model's values may exceed fp16's largest, 65,504, which no loss scale mends. "
    "Repeat the command with compute.precision=fp32, or bf16 on a GPU that has it."
)


def overflows_fp16(model_type: str) -> bool:
    """Whether it is of a family that vLLM or Unsloth keeps out of fp16, since its published weights give NaNs there."""
    return model_type.startswith(("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "plamo2", "qwen3_5", "qwen3_moe"))


# Each needs less memory than the one before.
METHODS = {
    row.name: row
    for row in (
        MethodSpec("full"),
        MethodSpec("lora", adapters=True),
        MethodSpec("qlora", adapters=True, quantised=True, package="bitsandbytes"),
    )
}

OBJECTIVES = {
    row.name: row
    for row in (
        ObjectiveSpec("sft", "replies", (2e-5, 2e-4)),
        ObjectiveSpec("dpo", "pairs", (1e-6, 1e-5), ("beta", "loss", "sft_weight"), has_reference=True),
        ObjectiveSpec("orpo", "pairs", (8e-6, 8e-5), ("beta",), learns_prompt=True),
        ObjectiveSpec("simpo", "pairs", (1e-6, 1e-5), ("beta", "gamma", "sft_weight")),
        ObjectiveSpec("kto", "verdicts", (1e-6, 1e-5), ("beta",), has_reference=True, has_mismatches=True),
    )
}
USERS_OBJECTIVE = ObjectiveSpec("your own", "any", (1e-6, 1e-5))
# What is measured beside a preference loss. Only the rewards say that a model is better.
REWARDS, LOGPROBS = ("reward_accuracy", "reward_margin"), ("chosen_logprob", "rejected_logprob")

# The default of `method.targets`. Runs record these names, so together they stand for any model's projections.
LLAMA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
EXPERTS = "experts"  # a target
EMBEDDING, HEAD = TABLES = ("embed_tokens", "lm_head")  # targets that get no adapter, and are trained whole

# Sizes that the engines use and the planner counts.
ATTENTION_BLOCK = 512  # queries whose scores exist at once, where no fused kernel serves
CHECKPOINT_TENSORS = 3  # for each trained weight: itself, and Adam's two moments
FLASH_HEAD_SIZES = range(8, 257, 8)
LOSS_CHUNK_LABELS = 1024  # whose logits exist at once
NF4_BLOCK = 64  # 4-bit values that share an fp32 scale
ZERO_BUCKET = 50_000_000  # elements that DeepSpeed reduces or prefetches at once
ZERO_SUB_GROUP = 2 * ZERO_BUCKET  # and that ZeRO-3 updates at once
ZERO_SMALL_PARAMETER = 100_000  # elements; ZeRO-3 keeps no larger one gathered
ZERO_SWAP_BUFFERS = 16  # for a layer's matrices with their adapters, the one being fetched ahead, and the head
