"""What a stock model does around its head is seen, not read from its config, where one key means different things."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwise.errors import RunError

_TINY, _HUGE = 2.0**-20, 2.0**40


class Bend(NamedTuple):
    """What becomes of the head's output: it is scaled, and then perhaps capped."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh() * self.cap
        return logits if self.scale == 1 else logits * self.scale


class HeadInput(nn.Module):
    """Takes the place of the stock head. It keeps the hidden states, and sends known logits on through the model."""

    def __init__(self, vocab: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=dtype)  # some models cast to its dtype
        self._vocab, self._hidden = vocab, list[Tensor]()

    def forward(self, hidden: Tensor) -> Tensor:
        self._hidden = [hidden]
        return self._known(hidden.device)

    def take(self) -> Tensor:
        return self._hidden.pop()

    def bend_of(self, logits: Tensor) -> Bend:
        """From what the model has made of the known ones."""
        known = self._known(logits.device)
        tiny, huge = logits.flatten()[:2].tolist()
        bend = Bend(tiny / _TINY, huge if huge < tiny / _TINY * _HUGE / 2 else None)
        if logits.shape != known.shape or not torch.allclose(bend(known), logits.float(), rtol=1e-5, atol=1e-6):
            raise RunError("The model does more to its logits than scale and cap them.")
        return bend

    def _known(self, device: torch.device) -> Tensor:
        ends = [torch.full((1,), value, device=device) for value in (_TINY, _HUGE)]
        return torch.cat([*ends, torch.linspace(-100, 100, self._vocab - 2, device=device)])[None, None]
