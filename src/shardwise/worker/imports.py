"""A quarter of the time that torch and transformers take to import would go to searching their objects for garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """What the block makes is never searched, so it is only for imports."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
