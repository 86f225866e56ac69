"""The arithmetic that a step really needs. Recomputation is never counted."""

from dataclasses import dataclass

from shardwise.config.schema.hardware import Hardware
from shardwise.data.packing import Group, label_count, shared_lengths, token_count, without_tails
from shardwise.spec.architecture import Architecture
from shardwise.spec.tables import MethodSettings, PrecisionSpec

PRODUCT_FLOPS = 2  # for each weight and token: a multiplication and an addition
BOTH_PASSES = 3  # as a multiple of the forward pass
ATTENTION_FLOPS = 2 * PRODUCT_FLOPS  # for each pair and number of a query: the scores, and the sum of the values


@dataclass(frozen=True)
class Work:
    """What some micro-batches hold."""

    rows: float = 0  # computed tokens
    keys: float = 0  # tokens of the examples, all of which attention sees
    labels: float = 0
    pairs: float = 0  # query-key pairs, averaged over the layers

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.rows + other.rows, self.keys + other.keys, self.labels + other.labels, self.pairs + other.pairs
        )

    def __mul__(self, times: float) -> "Work":
        return Work(self.rows * times, self.keys * times, self.labels * times, self.pairs * times)


def attended_pairs(model: Architecture, length: int) -> float:
    """Of causal attention over one sequence, averaged over the layers."""

    def causal(tokens: int) -> float:
        return tokens * (tokens + 1) / 2

    widths = model.attention_widths
    unseen = sum(width * causal(max(0, length - window)) for window, width in widths.items() if window)
    return causal(length) - unseen / (widths.total() or 1)


def group_work(model: Architecture, group: Group, share: bool) -> Work:
    needed = without_tails(group, share)
    lengths, shared = [len(sequence.tokens) for sequence in needed], shared_lengths(needed, share)
    pairs = sum(attended_pairs(model, n) for n in lengths) - sum(attended_pairs(model, n) for n in shared)
    return Work(sum(lengths) - sum(shared), token_count(group), label_count(group), pairs)


def product_passes(is_trained: bool) -> int:
    """A product is done forward, again for its input's gradient and, unless its weight is frozen, for that one's."""
    return BOTH_PASSES if is_trained else BOTH_PASSES - 1


def needed_flops(model: Architecture, method: MethodSettings, work: Work) -> float:
    per_weight = PRODUCT_FLOPS * product_passes(is_trained=not method.adapters)
    adapters = sum(share * kind.active_adapter_weights(method) for kind, share in model.layer_shares) * model.depth
    layers = per_weight * model.active_layer_weights + PRODUCT_FLOPS * BOTH_PASSES * adapters
    attention = BOTH_PASSES * ATTENTION_FLOPS * model.attention_widths.total()
    head = PRODUCT_FLOPS * product_passes(model.trains_head(method)) * model.embedding_parameters
    return layers * work.rows + attention * work.pairs + head * work.labels


def peak_flops(hardware: Hardware, precision: PrecisionSpec) -> float | None:
    """Of one device; None where the sheet does not say."""
    tflops = (not precision.is_16_bit and hardware.fp32_tflops) or hardware.peak_tflops
    return tflops * 1e12 if tflops else None
