"""RMSNorm as torch's one kernel. The stock module is eight, most of them in fp32."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm


class FusedNorm(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.epsilon = stock.weight, stock.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        # The kernel wants one dtype, and autocast would make that fp32.
        dtype = torch.promote_types(hidden.dtype, self.weight.dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            return rms_norm(hidden.to(dtype), hidden.shape[-1:], self.weight.to(dtype), self.epsilon)


def fuse_norms(model: nn.Module, final_norm: str) -> None:
    """Replaces all those of the final norm's class."""
    stock = type(model.get_submodule(final_norm))
    for name, module in list(model.named_modules()):
        if type(module) is stock:
            model.set_submodule(name, FusedNorm(module))
