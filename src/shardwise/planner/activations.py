"""Bytes that autograd keeps for one token, read off the stock layers' forward pass.

`expansion` is the keys for each computed token, which is above 1 where prefixes are shared.
"""

from shardwise.planner.placement import Placement
from shardwise.spec.architecture import Projection
from shardwise.spec.tables import FP32_BYTES

_MASK_BYTES = 1  # of dropout on a GPU; a CPU keeps its mask as numbers
# Tensors of the MLP's width: the gate's output, its activation and the up projection's output.
_MLP_TENSORS, _COMPILED_MLP_TENSORS = 3, 2
_MLP_GRADIENTS = 3  # that are alive at once


def hidden_state_bytes(part: Placement) -> float:
    """Between two layers."""
    return part.residual_width * part.residual_bytes


def gathered_bytes(part: Placement) -> float:
    """A hidden state, or its gradient, once the tensor group has gathered it."""
    return part.model.hidden * part.compute_bytes if part.layout.tensor > 1 else 0


def keeps_norm_inputs(part: Placement) -> bool:
    """As they are, and not as copies."""
    return part.layout.compiled or part.has_fused_kernels


def norm_bytes(part: Placement) -> float:
    """For each number that an RMSNorm takes: its input. Unfused, that is in fp32, with the normalised value too."""
    if keeps_norm_inputs(part):
        return part.residual_bytes
    return FP32_BYTES if part.adapters else 2 * FP32_BYTES


def layer_bytes(part: Placement, expansion: float) -> float:
    """Without checkpointing."""
    adapters = part.compute_bytes * part.method.rank * len(part.adapted)
    return _attention_bytes(part, expansion) + _mlp_bytes(part) + adapters


def kept_bytes(part: Placement, expansion: float) -> float:
    """What a layer holds from its forward pass until its backward pass."""
    if not part.layout.recomputes:
        return layer_bytes(part, expansion)
    if part.layout.checkpointing == "full":
        return hidden_state_bytes(part)
    attention_and_products = part.model.layer.query_width + sum(each.outputs for each in part.kept_products)
    return hidden_state_bytes(part) + part.compute_bytes * attention_and_products / part.layout.tensor


def backward_bytes(part: Placement) -> float:
    """What the backward pass adds at its widest, which is in the MLP."""
    down, one_tensor = part.projections("mlp", ending=True), part.compute_bytes * part.mlp_width
    if not part.layout.compiled:  # it frees the last product's input, if that was kept
        tensors = _MLP_GRADIENTS - 1 if _input_bytes(part, down) else _MLP_GRADIENTS
    elif part.layout.recomputes:  # one kernel reads all that a recomputation needs, an adapter's part too
        tensors = _MLP_GRADIENTS + len([each for each in down if each in part.adapted])
    else:
        tensors = 1
    # Under tensor parallelism the first to come, the output's gradient for all tokens, can be wider still.
    gathered = 0 if part.model.layer.experts else gathered_bytes(part) + one_tensor
    return max(tensors * one_tensor, gathered) + hidden_state_bytes(part)


def _attention_bytes(part: Placement, expansion: float) -> float:
    layer, layout = part.model.layer, part.layout
    whole = part.residual_width * norm_bytes(part)
    whole += layer.hidden * _input_bytes(part, part.projections("attention", ending=False))

    queries_and_output, keys_and_values = 2 * layer.query_width, 2 * layer.key_width * expansion
    if not part.has_flash_attention and not part.on_cpu:  # that kernel wants a key head for each query head
        keys_and_values = 2 * layer.query_width * expansion
    log_sums = FP32_BYTES * layer.heads
    split = part.compute_bytes * (queries_and_output + keys_and_values) + log_sums
    if layer.qk_norm:
        split += (layer.query_width + layer.key_width) * norm_bytes(part)
    # A single kernel's output is the next product's input. Otherwise it is copied on the way.
    is_single_kernel = part.has_flash_attention or layout.compiled
    if not is_single_kernel or layout.context > 1 or part.method.dropout:
        split += layer.query_width * _input_bytes(part, part.projections("attention", ending=True))
    return whole + split / layout.tensor


def _mlp_bytes(part: Placement) -> float:
    layer, compiled = part.model.layer, part.layout.compiled
    # The compiler keeps attention's 16-bit result, and adds it to the residual stream again.
    whole = part.residual_width * (part.compute_bytes if compiled else norm_bytes(part))
    if layer.experts:
        outputs = layer.active_experts  # each expert's, before weighting
        inputs = 0 if part.adapters else layer.active_experts + 1  # each expert's copy of the token, and the router's
        whole += part.residual_width * part.compute_bytes * (outputs + inputs)
    else:
        whole += layer.hidden * _input_bytes(part, part.projections("mlp", ending=False))
    gating = (_COMPILED_MLP_TENSORS if compiled else _MLP_TENSORS) * part.compute_bytes
    return whole + part.mlp_width * (gating + _input_bytes(part, part.projections("mlp", ending=True)))


def _input_bytes(part: Placement, projections: list[Projection]) -> float:
    """For each number of an input that they share. A frozen one keeps nothing; an eager cast is not shared."""
    if not part.adapters:
        casts_each = part.autocast and not part.layout.compiled
        return part.compute_bytes * (max(1, len(projections)) if casts_each else 1)
    adapted = [each for each in projections if each in part.adapted]
    if part.method.dropout:
        return len(adapted) * (part.compute_bytes + (part.compute_bytes if part.on_cpu else _MASK_BYTES))
    return part.compute_bytes if adapted else 0
