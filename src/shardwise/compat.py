"""What differs between the releases of torch that are supported. Each feature is asked for, never a version number."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention.varlen import varlen_attn

# Older releases take fewer key heads than query heads without being asked, and do not know the argument.
VARLEN_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def is_compiling() -> bool:
    """In older releases torch's own is false once Dynamo is done, as when a checkpoint's `context_fn` is called."""
    return torch.compiler.is_compiling() or get_proxy_mode() is not None


def try_allocator_settings(settings: str) -> bool:
    """False if this torch does not know one of the keys.

    The name is private, and tests/worker/test_allocator.py watches it. The public way is a variable, in which an
    unknown key ends the process.
    """
    try:
        torch._C._accelerator_setAllocatorSettings(settings)
    except ValueError:
        return False
    return True


@contextmanager
def bytes_as_floats(model: nn.Module) -> Iterator[None]:
    """Around `fully_shard` of a meta model, which in older releases refuses parameters that are not floats.

    Those releases also gather bytes in the compute dtype, which holds each exactly. Their reader must cast them back.
    """
    places = [
        (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dtype == torch.uint8
    ]

    def cast(dtype: torch.dtype) -> None:
        for module, name in places:
            setattr(module, name, nn.Parameter(getattr(module, name).to(dtype), requires_grad=False))

    cast(torch.float32)
    yield
    cast(torch.uint8)
