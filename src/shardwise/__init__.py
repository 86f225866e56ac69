"""Fine-tune Llama- and Mistral-class models with one command. docs/python.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise.errors import Interrupted, RunError, UserError

__all__ = [
    "Comparison",
    "Interrupted",
    "Plan",
    "Queued",
    "RunError",
    "RunStatus",
    "Submitted",
    "SweepStatus",
    "UserError",
    "evaluate",
    "export",
    "launch",
    "plan",
    "status",
    "submit",
    "sweep",
    "train",
]

if TYPE_CHECKING:
    from shardwise.python import (
        Comparison,
        Plan,
        Queued,
        RunStatus,
        Submitted,
        SweepStatus,
        evaluate,
        export,
        launch,
        plan,
        status,
        submit,
        sweep,
        train,
    )
else:
    # Python binds a package to its parent when it first loads it, which would hide the function of this name.
    importlib.import_module("shardwise.sweep")
    del sweep

    def __getattr__(name: str) -> Any:
        """Loaded on first use, so that importing any part of Shardwise stays instant."""
        if name not in __all__:
            raise AttributeError(f"module 'shardwise' has no attribute '{name}'")
        return getattr(importlib.import_module("shardwise.python"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
