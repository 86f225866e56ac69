"""Fine-tune Llama- and Mistral-class models with one command. docs/python.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise.errors import Interrupted, RunError, UserError

__all__ = [
    "Interrupted",
    "Plan",
    "RunError",
    "RunStatus",
    "Submitted",
    "UserError",
    "plan",
    "status",
    "submit",
    "train",
]

if TYPE_CHECKING:
    from shardwise.commands.plan import Plan
    from shardwise.commands.python import plan, submit, train
    from shardwise.commands.status import RunStatus, status
    from shardwise.commands.submit import Submitted
else:

    def __getattr__(name: str) -> Any:
        """Loaded on first use, so that importing any part of Shardwise stays instant."""
        if name not in __all__:
            raise AttributeError(f"module 'shardwise' has no attribute '{name}'")
        return getattr(importlib.import_module("shardwise.commands.python"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
