"""The names that DeepSpeed does not make public. tests/engines/test_upstream.py fails when they change."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed


def skip_inference_op() -> None:
    """On CPU, joining the process group would compile for over a minute an op that training never calls."""
    deepspeed.ops.__compatible_ops__ = {}  # only that op asks it, and reading it would run a compiler on every op


def allow_fp16_on_any_cpu() -> None:
    """DeepSpeed asks whether oneDNN has fp16 kernels. torch has others where it has not."""
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


def keep_quiet_about_overflows() -> None:
    """DeepSpeed would warn that it skips a step, which we repeat or end the run at."""
    deepspeed.utils.logger.addFilter(_is_not_about_an_overflow)


def _is_not_about_an_overflow(record: logging.LogRecord) -> bool:
    return "OVERFLOW!" not in record.getMessage()


def master_fragment(parameter: Any) -> Any:
    """Where stages 1 and 2 keep this rank's part of a parameter, or None.

    The public getters assemble the whole tensor on every rank, and fail with two parameter groups.
    """
    return parameter._hp_mapping


@contextmanager
def sized_as_if_in_memory(parameter: Any) -> Iterator[None]:
    """The public setters check a value against the piece's size, and a piece that is on disk has one element."""
    piece = parameter.ds_tensor
    placeholder, piece.data = piece.data, piece.data.new_empty(1).expand(parameter.partition_numel())
    try:
        yield
    finally:
        piece.data = placeholder
