"""Bytes that autograd keeps for one token, read off the stock layers' forward pass.

`expansion` is the keys for each computed token, which is above 1 where prefixes are shared.
"""

from shardwise.planner.placement import Placement
from shardwise.spec.architecture import Projection
from shardwise.spec.tables import ATTENTION_BLOCK, FLASH_HEAD_SIZES, FP32_BYTES

_MASK_BYTES = 1  # of dropout on a GPU; a CPU keeps its mask as numbers
_COMPILED_MLP_TENSORS = 2  # of its width: the compiler repeats the activation
_MLP_GRADIENTS = 3  # that are alive at once
_NORM_BACKWARD_TENSORS, _FUSED_NORM_BACKWARD_TENSORS = 4, 2  # the unfused ones are in fp32
_SCORE_TENSORS = 4  # in fp32, in the backward pass of attention that is written out


def hidden_state_bytes(placement: Placement) -> float:
    """Between two layers."""
    return placement.residual_width * placement.residual_bytes


def gathered_bytes(placement: Placement) -> float:
    """A hidden state, or its gradient, once the tensor group has gathered it."""
    return placement.model.hidden * placement.compute_bytes if placement.layout.tensor > 1 else 0


def keeps_norm_inputs(placement: Placement) -> bool:
    """Whether a norm keeps its input as it is, rather than an fp32 copy."""
    return placement.layout.compiled or placement.has_fused_norms


def norm_bytes(placement: Placement) -> float:
    """What an RMSNorm keeps for each number: its input. Unfused, that is in fp32, with the normalised value too."""
    if keeps_norm_inputs(placement):
        return placement.residual_bytes
    normalised = FP32_BYTES if placement.on_cpu else placement.residual_bytes
    return FP32_BYTES if placement.adapters else FP32_BYTES + normalised  # a frozen scale needs no gradient


def norm_backward_bytes(placement: Placement) -> float:
    if placement.has_fused_norms:
        return _FUSED_NORM_BACKWARD_TENSORS * hidden_state_bytes(placement)
    return _NORM_BACKWARD_TENSORS * FP32_BYTES * placement.residual_width


def layer_bytes(placement: Placement, expansion: float) -> float:
    """Without checkpointing."""
    adapters = placement.compute_bytes * placement.method.rank * len(placement.adapted)
    layer, whole = placement.layer, placement.residual_width
    # The compiler keeps attention's 16-bit result for the second norm, and adds it to the residual stream again.
    second_norm = placement.compute_bytes if placement.layout.compiled else norm_bytes(placement)
    norms = whole * (norm_bytes(placement) + max(0, layer.norms - 1) * second_norm)
    mixers = layer.mixer_bytes.get(placement.compute_bytes, 0) * expansion
    return norms + _attention_bytes(placement, expansion) + mixers + mlp_bytes(placement) + adapters


def score_bytes(placement: Placement, longest: int) -> float:
    """For each token whose scores are written out, while a layer's backward pass has them."""
    heads = placement.layer.heads / placement.attention_split / placement.layout.context
    return _SCORE_TENSORS * FP32_BYTES * heads * longest


def scored_rows(placement: Placement, longest: int) -> int:
    """The tokens whose scores exist at once: none, where a fused kernel serves."""
    if placement.model.packing == "single":
        return longest if placement.has_eager_attention else 0
    return min(longest, ATTENTION_BLOCK) if placement.layer.has_cap_or_sinks else 0


def kept_bytes(placement: Placement, expansion: float) -> float:
    """What a layer holds from its forward pass until its backward pass."""
    if not placement.layout.recomputes:
        return layer_bytes(placement, expansion)
    if placement.layout.checkpointing == "full":
        return hidden_state_bytes(placement)
    attention_and_products = placement.layer.query_width + sum(each.outputs for each in placement.kept_products)
    return hidden_state_bytes(placement) + placement.compute_bytes * attention_and_products / placement.layout.tensor


def backward_bytes(placement: Placement) -> float:
    """What the backward pass adds at its widest, which is in the MLP."""
    down, one_tensor = placement.projections("mlp", ending=True), placement.compute_bytes * placement.mlp_width
    if not placement.layout.compiled:  # it frees the last product's input, if that was kept
        tensors = _MLP_GRADIENTS - 1 if _input_bytes(placement, down) else _MLP_GRADIENTS
    elif placement.layout.recomputes:  # one kernel reads all that a recomputation needs, an adapter's part too
        tensors = _MLP_GRADIENTS + len([each for each in down if each in placement.adapted])
    else:
        tensors = 1
    # Under tensor parallelism the first to come, the output's gradient for all tokens, can be wider still.
    gathered = 0 if placement.layer.experts else gathered_bytes(placement) + one_tensor
    return max(tensors * one_tensor, gathered) + hidden_state_bytes(placement)


def tile_bytes(placement: Placement) -> float:
    """In place of the MLP's own and of `backward_bytes`, where it runs in tiles."""
    hidden, tiles = hidden_state_bytes(placement), placement.layout.mlp_tiles
    whole = gathered_bytes(placement) or placement.model.hidden * placement.residual_bytes
    one_tile = (mlp_bytes(placement) + backward_bytes(placement) - hidden) / tiles
    return hidden + 2 * whole + one_tile


def attention_backward_bytes(placement: Placement, expansion: float) -> float:
    """What it adds to the layer's own, once the MLP's are freed: gradients, and a fused kernel's workspace."""
    layer, compute = placement.layer, placement.compute_bytes
    gradients = compute * (2 * layer.query_width + 2 * layer.key_width * expansion)
    # FlashAttention sums the queries' gradient in fp32, and has that of keys and values once for each query head.
    workspace = layer.query_width * (FP32_BYTES + (2 * compute * expansion if layer.kv_heads < layer.heads else 0))
    workspaces = 2 if placement.has_efficient_attention else 1 if placement.has_flash_attention else 0
    return hidden_state_bytes(placement) + (gradients + workspaces * workspace) / placement.attention_split


def _attention_bytes(placement: Placement, expansion: float) -> float:
    layer, layout = placement.layer, placement.layout
    if not layer.heads:
        return 0
    whole = layer.hidden * _input_bytes(placement, placement.projections("attention", ending=False))
    has_flash = placement.has_flash_attention and layer.head_dim in FLASH_HEAD_SIZES

    expansion = 1 if placement.has_cascade_attention else expansion
    queries_and_output, keys_and_values = 2 * layer.query_width, 2 * layer.key_width * expansion
    if not has_flash and not placement.on_cpu:  # that kernel wants a key head for each query head
        keys_and_values = 2 * layer.query_width * expansion
    log_sums = FP32_BYTES * layer.heads
    split = placement.compute_bytes * (queries_and_output + keys_and_values) + log_sums
    if layer.qk_norm:
        split += (layer.query_width + layer.key_width) * norm_bytes(placement)
    # A single kernel's output is the next product's input. Otherwise it is copied on the way.
    is_single_kernel = has_flash or placement.has_cascade_attention or layout.compiled
    if not is_single_kernel or layout.context > 1 or placement.method.dropout:
        split += layer.query_width * _input_bytes(placement, placement.projections("attention", ending=True))
    return whole + split / placement.attention_split


def mlp_bytes(placement: Placement) -> float:
    layer, compiled = placement.layer, placement.layout.compiled
    whole = 0.0
    if layer.experts:
        outputs = layer.active_experts  # each expert's, before weighting
        are_frozen = placement.adapters and not layer.adapted_experts(placement.method)
        inputs = 0 if are_frozen else layer.active_experts + 1  # each expert's copy of the token, and the router's
        if placement.adapters and not are_frozen:  # as a trained matrix does, the last one keeps its input
            whole += placement.compute_bytes * layer.expert_width * layer.active_experts / placement.layout.tensor
        whole += placement.residual_width * placement.compute_bytes * (outputs + inputs)
    if layer.intermediate:
        whole += layer.hidden * _input_bytes(placement, placement.projections("mlp", ending=False))
    gating = (
        min(layer.mlp_tensors, _COMPILED_MLP_TENSORS) if compiled else layer.mlp_tensors
    ) * placement.compute_bytes
    return whole + placement.mlp_width * (gating + _input_bytes(placement, placement.projections("mlp", ending=True)))


def _input_bytes(placement: Placement, projections: list[Projection]) -> float:
    """For each number of an input that they share. A frozen one keeps nothing; an eager cast is not shared."""
    if not placement.adapters:
        casts_each = placement.autocast and not placement.layout.compiled
        return placement.compute_bytes * (max(1, len(projections)) if casts_each else 1)
    adapted = [each for each in projections if each in placement.adapted]
    if placement.method.dropout:
        return len(adapted) * (placement.compute_bytes + (placement.compute_bytes if placement.on_cpu else _MASK_BYTES))
    return placement.compute_bytes if adapted else 0
