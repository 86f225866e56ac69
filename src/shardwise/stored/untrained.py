"""Adapters leave the embeddings as they are, so a special token that the base model never learned stays unlearned."""

from pathlib import Path

import numpy as np

from shardwise.spec.architecture import Architecture
from shardwise.stored.tensors import FLOATS, embedding_and_head, stored_tensors

_SAMPLED_ROWS = 512
_SHORT = 0.2  # of the usual length of a row: it is still at its initial value, or has only decayed
_ALIKE = 0.999  # cosine: tokens that never occurred all got the same updates


def untrained_tokens(weights_folder: Path, model: Architecture, tokens: dict[int, str]) -> list[str]:
    """Those of `tokens` whose input or output embedding looks untouched by pre-training. Reads only a few rows."""
    found: set[int] = set()
    for matrix in embedding_and_head(stored_tensors(weights_folder), model):
        if not matrix or matrix.dtype not in FLOATS or matrix.shape[-1] == 1:  # 4-bit codes are one column
            continue
        count = matrix.shape[0]
        spread = np.linspace(0, count - 1, _SAMPLED_ROWS).astype(int).tolist()
        usual = np.median(np.linalg.norm(matrix.rows(spread), axis=1))
        for index in (index for index in tokens if index < count):
            # Unused tokens are reserved side by side.
            nearby = [other for other in range(max(0, index - 8), min(count, index + 9)) if other != index]
            row, others = matrix.rows([index])[0], matrix.rows(nearby)
            length = np.linalg.norm(row)
            alike = others @ row > _ALIKE * length * np.linalg.norm(others, axis=1)
            if length < _SHORT * usual or alike.sum() >= 2:
                found.add(index)
    return [tokens[index] for index in sorted(found)]
