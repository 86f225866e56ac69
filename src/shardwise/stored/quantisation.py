"""The quantised formats that are read, FP8, MXFP4 and bitsandbytes 4-bit, and the names of the others."""

import json
import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shardwise.errors import UnrunnableError, UserError
from shardwise.spec.architecture import Shapes
from shardwise.stored.tensors import StoredTensor

log = logging.getLogger(__name__)

CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")  # the last is MLX's
FP8 = ("F8_E4M3", "F8_E5M2")
USE_INSTEAD = "Use the model that it was made from, with method=qlora if memory is short."

MXFP4_BLOCK = 32  # values that share an exponent

Tensors = Mapping[str, StoredTensor]

_COMPANION = re.compile(r"(.+?)(_scale(_inv)?|\.(nested_)?(absmax|quant_map)|\.quant_state\.\w+)")
_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "bitsandbytes": "bitsandbytes 8-bit", "mlx": "MLX"}


@dataclass(frozen=True)
class Scheme:
    name: Literal["FP8", "MXFP4", "bitsandbytes 4-bit"]
    block: tuple[int, ...] = (128, 128)  # the rows and columns that share an FP8 scale, unless a row or all do


def read_scheme(config: Mapping[str, Any], model: str) -> Scheme | None:
    """From `config.json`. A scheme that cannot be read is refused."""
    if not (settings := next((config[key] for key in CONFIG_KEYS if config.get(key)), None)):
        return None
    method = settings.get("quant_method")
    if method is None:
        is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        method = "bitsandbytes" if is_bitsandbytes else "mlx" if "group_size" in settings else "an unnamed scheme"
    if method == "bitsandbytes" and settings.get("load_in_4bit", settings.get("_load_in_4bit")):
        return Scheme("bitsandbytes 4-bit")
    if method == "mxfp4":
        return Scheme("MXFP4")
    if method in ("fp8", "fbgemm_fp8") or (method == "modelopt" and settings.get("quant_algo") == "FP8"):
        return _fp8(settings.get("weight_block_size"))
    if method == "compressed-tensors" and (scheme := _compressed_fp8(settings)):
        return scheme
    variant = settings.get("format") if method == "compressed-tensors" else settings.get("quant_algo")
    name = _NAMES.get(method, method) + (f" ({variant})" if variant else "")
    raise UnrunnableError(
        f"model.name={model} is quantised with {name}, and only FP8, MXFP4 and bitsandbytes 4-bit can be read. "
        + USE_INSTEAD
    )


def _fp8(block: list[int] | None) -> Scheme:
    if not block:
        return Scheme("FP8")
    if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
        raise ValueError(f"{block} is not a block size")
    return Scheme("FP8", tuple(block))


def _compressed_fp8(settings: Mapping[str, Any]) -> Scheme | None:
    """None for its other formats, and where the weights were also rotated or packed as sparse."""
    groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    is_fp8 = groups and all((group.get("type"), group.get("num_bits")) == ("float", 8) for group in groups)
    is_dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
    if not is_fp8 or not is_dense or settings.get("transform_config"):
        return None
    return _fp8(next((group["block_structure"] for group in groups if group.get("block_structure")), None))


def fp8_scale(tensors: Tensors, weight: str) -> str | None:
    """The name of a weight's scales. Under either name they multiply it."""
    return next((name for name in (f"{weight}_scale_inv", f"{weight}_scale") if name in tensors), None)


def fp8_block(scheme: Scheme, weight: tuple[int, ...], scales: tuple[int, ...]) -> tuple[int, ...] | None:
    """The rows and columns that each scale covers. None if the shapes do not go together."""
    if len(weight) != 2:
        return None
    if math.prod(scales) == 1:
        return weight
    if scales in ((weight[0], 1), (weight[0],)):
        return 1, weight[1]
    grid = tuple(math.ceil(size / step) for size, step in zip(weight, scheme.block, strict=True))
    return scheme.block if scales == grid else None


def four_bit_state(tensors: Tensors, weight: str) -> dict[str, Any] | None:
    """What bitsandbytes recorded about a weight (`quant_type`, `blocksize`, `shape`), if it quantised it."""
    for kind in ("nf4", "fp4"):
        if record := tensors.get(name := f"{weight}.quant_state.bitsandbytes__{kind}"):
            try:
                state = json.loads(record.read())
                if state["quant_type"] == kind and state["blocksize"] > 0 and len(state["shape"]) == 2:
                    return state
            except (ValueError, LookupError, TypeError):
                pass
            raise UserError(f"{name} in {record.path} is damaged. Download or copy the model again.")
    return None


def mxfp4_parts(tensors: Tensors, weight: str) -> tuple[str, str] | None:
    """The names of the experts' codes, as [experts, outputs, blocks, bytes], and of their exponents."""
    codes, exponents = f"{weight}_blocks", f"{weight}_scales"
    if codes not in tensors or exponents not in tensors:
        return None
    found = tensors[codes].shape, tensors[codes].dtype, tensors[exponents].dtype
    is_whole = len(found[0]) == 4 and found == ((*tensors[exponents].shape, MXFP4_BLOCK // 2), "U8", "U8")
    return (codes, exponents) if is_whole else None


def unpacked_shapes(tensors: Tensors) -> Shapes:
    """The tensors that the files stand for: without scales, and each quantised one in the shape of its values."""
    shapes: Shapes = {}
    for name, tensor in tensors.items():
        weight = re.sub(r"_(blocks|scales)$", "", name)
        if parts := mxfp4_parts(tensors, weight):
            experts, outputs, blocks, _ = tensors[parts[0]].shape
            shapes[weight] = (experts, blocks * MXFP4_BLOCK, outputs)
        elif not ((companion := _COMPANION.fullmatch(name)) and companion[1] in tensors):
            state = four_bit_state(tensors, name)
            shapes[name] = tuple(state["shape"]) if state else tensor.shape
    return shapes


def warn_if_begun_without_scales(skeleton: Path) -> None:
    """Only the first release left the quantisation in a run's skeleton."""
    with suppress(OSError, ValueError, UserError):
        scheme = read_scheme(json.loads((skeleton / "config.json").read_bytes()), "")
        if scheme and scheme.name == "FP8":
            log.warning("This run began when FP8 models were read without their scales. Train it again, with --fresh.")
