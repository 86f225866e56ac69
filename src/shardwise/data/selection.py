"""Which examples are held out, and how often each of the others is trained on. No choice depends on `train.seed`."""

import numpy as np
from numpy.typing import NDArray

from shardwise.data.ledger import TAIL, WHOLE, Ledger
from shardwise.data.rows import TextBlock, counted
from shardwise.errors import UserError

Hashes = NDArray[np.int64]  # a row an example: the hash of all of it, and of its prompt


def hold_out(keys: NDArray[np.int64], fraction: float) -> NDArray[np.bool_]:
    """Those with the lowest hashes: a fair sample of a sorted file, with all copies of one on the same side."""
    values, counts = np.unique(keys, return_counts=True)
    if len(values) < 2:
        raise UserError("data.eval_fraction needs at least two different examples. Set data.eval_fraction=0.")
    wanted, taken = max(1, round(fraction * len(keys))), []
    for value, count in zip(values[:-1], counts[:-1], strict=True):
        if count <= wanted:
            taken.append(value)
            wanted -= count
            if not wanted:
                break
    return np.isin(keys, taken or values[counts.argmin()])


def hold_out_rows(ledger: Ledger, fraction: float) -> NDArray[np.bool_]:
    """Rows that are too long take part, so that the length, which depends on the tokenizer, moves no other row."""
    part, keys = ledger.column("part"), ledger.column("key")
    held, whole = part == TAIL, part == WHOLE
    if not held.any() or (fraction * whole.sum() >= 0.5 and len(np.unique(keys[whole])) > 1):
        held[whole] = hold_out(keys[whole], fraction)
    return held


def head_and_tail(block: TextBlock, fraction: float) -> tuple[TextBlock, TextBlock]:
    """The tail is that share of the characters, or a little more, so as to begin with a line or a word."""
    text = block.text
    cut = int(len(text.rstrip()) * (1 - fraction))
    earliest = max(1, cut - (len(text) - cut) // 4)
    cut = text.rfind("\n", earliest, cut) + 1 or max(text.rfind(" ", earliest, cut), 0) or cut
    return TextBlock(text[:cut], ends=False), TextBlock(text[cut:], block.ends)


def repeat(indices: NDArray[np.int64], weight: float) -> NDArray[np.int64]:
    """A weight of 2.5 takes every example twice, and a fixed half of them once more."""
    if not len(indices):
        return indices
    whole, extra = divmod(max(1, round(weight * len(indices))), len(indices))
    some = np.sort(np.random.RandomState(0).permutation(indices)[:extra]) if extra else indices[:0]
    return np.concatenate([np.tile(indices, whole), some])


def duplicates(hashes: Hashes) -> int:
    return len(hashes) - len(np.unique(hashes[:, 0]))


def overlap(train: Hashes, held_out: Hashes) -> tuple[int, int]:
    """How many held-out examples are also trained on, and how many more have a prompt that is."""
    same, same_prompt = (np.isin(held_out[:, column], train[:, column]) for column in (0, 1))
    return int(same.sum()), int((same_prompt & ~same).sum())


def describe_repeats(repeated: int, same: int, same_prompt: int) -> list[str]:
    found = {
        f"Exact duplicates: {counted(repeated, 'training example')}. They are kept.": repeated,
        f"Overlap: {counted(same, 'evaluation example')} also in the training data, which flatters the loss.": same,
        f"Overlap: {counted(same_prompt, 'evaluation example')} with a first prompt that is trained on.": same_prompt,
    }
    return [sentence for sentence, count in found.items() if count]
