"""Compares a folder's tensors with those that the stock model needs, from the headers alone and without torch."""

import math
import re
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwise.errors import UserError
from shardwise.spec.architecture import Architecture, Shapes
from shardwise.stored.quantisation import (
    FP8,
    USE_INSTEAD,
    Scheme,
    Tensors,
    four_bit_state,
    fp8_block,
    fp8_scale,
    mxfp4_parts,
    unpacked_shapes,
)
from shardwise.stored.tensors import FLOATS, stored_tensors

_ACTIVATION_SCALE = re.compile(r"\.(input|output|activation|q|k|v|kv|prob)_scale(_ub)?$")  # for serving in FP8
_AGAIN = "Download or save the model again, with the config.json that belongs to it."


def check_tensors(
    folder: Path, model: Architecture, scheme: Scheme | None, needed: Shapes, others: Collection[str]
) -> None:
    """`needed` are the weights by their stored names, and `others` the tensors that may lie beside them."""
    tensors = stored_tensors(folder)
    packed = {name: parts for name in needed if scheme == Scheme("MXFP4") and (parts := mxfp4_parts(tensors, name))}
    try:
        if missing := [name for name in needed if name not in tensors and name not in packed]:
            raise _Mismatch(f"has no {_listed(missing)}. {_explain_missing(missing, tensors, model)}")
        companions = {part for parts in packed.values() for part in parts}
        for name, shape in unpacked_shapes(tensors).items():
            if name in packed:
                _check_shape(name, shape, needed[name])
            elif name in needed or (name in others and _is_quantised(tensors, name)):
                companions.update(_check_tensor(tensors, name, needed.get(name, shape), scheme))
        if scheme and scheme.name == "FP8" and not companions:  # FP8 codes that were saved as floats look like weights
            raise _Mismatch(
                "has no FP8 tensor, but its config.json says FP8, so its scales may have been lost. "
                "If the weights were restored with their scales, remove quantization_config from that file."
            )
        known = {*needed, *companions, *others}
        unknown = [name for name in tensors if name not in known]
        if unknown := [name for name in unknown if not (scheme and _ACTIVATION_SCALE.search(name))]:
            raise _Mismatch(
                f"has {_listed(unknown)}, for which the {model.model_type} model of its config.json has no place. "
                "Use the config.json that belongs to these weights, or save the model without what is not part of it."
            )
    except _Mismatch as mismatch:
        raise UserError(f"The model in {folder} {mismatch}") from None


class _Mismatch(Exception):
    """The rest of a sentence that begins with the model."""


def _is_quantised(tensors: Tensors, name: str) -> bool:
    return name in tensors and (tensors[name].dtype in FP8 or bool(four_bit_state(tensors, name)))


def _check_tensor(tensors: Tensors, name: str, shape: tuple[int, ...], scheme: Scheme | None) -> list[str]:
    """Returns the names of its scales, if it is quantised."""
    tensor, is_fp8 = tensors[name], scheme is not None and scheme.name == "FP8"
    if scheme and not is_fp8 and (state := four_bit_state(tensors, name)):
        return _check_four_bit(tensors, name, shape, state)
    if not tensor.size:
        raise _Mismatch(f"has an empty {name}, as a save without gathering the shards leaves it. {_AGAIN}")
    if tensor.dtype not in FLOATS and not (is_fp8 and tensor.dtype in FP8):
        cause = f"which its {scheme.name} records do not explain" if scheme else "but config.json names no quantisation"
        raise _Mismatch(f"stores {name} as {tensor.dtype}, {cause}. {USE_INSTEAD}")
    _check_shape(name, tensor.shape, shape)
    if scheme is None or tensor.dtype in FLOATS:
        return []
    if not (scale := fp8_scale(tensors, name)):
        raise _Mismatch(f"stores {name} in FP8, but has no {name}_scale_inv or {name}_scale. {_AGAIN}")
    if (found := tensors[scale]).dtype not in FLOATS or not fp8_block(scheme, shape, found.shape):
        raise _Mismatch(
            f"has {found.dtype} scales of shape {found.shape} in {scale}, which are not floats for the whole, "
            f"the rows or the {scheme.block} blocks of a {shape} weight. {USE_INSTEAD}"
        )
    return [scale]


def _check_four_bit(tensors: Tensors, name: str, shape: tuple[int, ...], state: dict[str, Any]) -> list[str]:
    if not find_spec("bitsandbytes"):
        raise _Mismatch("is stored in 4 bits, which needs bitsandbytes. Install it with `pip install bitsandbytes`.")
    _check_shape(name, tuple(state["shape"]), shape)
    blocks = math.ceil(math.prod(shape) / state["blocksize"])
    sizes = {name: math.ceil(math.prod(shape) / 2), f"{name}.absmax": 4 * blocks, f"{name}.quant_map": 4 * 16}
    if nested := state.get("nested_blocksize"):  # the scales are quantised in turn, to a byte each
        sizes[f"{name}.absmax"] = blocks
        sizes |= {f"{name}.nested_absmax": 4 * math.ceil(blocks / nested), f"{name}.nested_quant_map": 4 * 256}
    for part, size in sizes.items():
        if part not in tensors:
            raise _Mismatch(f"has no {part}. {_AGAIN}")
        if tensors[part].size != size:
            raise _Mismatch(f"has {tensors[part].size} bytes in {part}, not {size}. {_AGAIN}")
    return [*sizes, f"{name}.quant_state.bitsandbytes__{state['quant_type']}"]


def _check_shape(name: str, found: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if found != needed:
        raise _Mismatch(f"gives {name} the shape {found}, but its config.json needs {needed}. {_AGAIN}")


def _explain_missing(missing: list[str], tensors: Tensors, model: Architecture) -> str:
    if missing == [model.stored_names.get(model.paths.head_weight, model.paths.head_weight)]:
        return "If its head is its embedding, set tie_word_embeddings to true in its config.json."
    if packed := next((name for name in tensors if name.endswith((".qweight", ".weight_packed"))), None):
        return f"It has {packed}, so it is quantised with AWQ, GPTQ or the like, which cannot be read. {USE_INSTEAD}"
    if wrapped := next((name for name in tensors if name.endswith(missing[0])), None):
        prefix = wrapped.removesuffix(missing[0])
        return (
            f"Its names begin with {prefix}, as when a compiled or wrapped model is saved. Save the unwrapped model, "
            "or remove that prefix from each name with safetensors.torch's load_file and save_file."
        )
    return _AGAIN


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
