"""The rules for adapters, which all three trainers hand to peft."""

import math
import re

from shardwise.importers.draft import Draft
from shardwise.importers.keys import Key
from shardwise.importers.tables import lacking, unless_off
from shardwise.spec.tables import EXPERTS, TABLES

_MODULE = re.compile(r"[\w-]+(\.[\w-]+)*")

NO_VARIANT = lacking("adapters are plain LoRA")
NO_8_BITS = lacking("frozen weights have 16 bits, or 4 with method=qlora")
NF4 = "method=qlora is always NF4, with fp32 scales"


def targets(draft: Draft, key: Key) -> None:
    if not all(map(_MODULE.fullmatch, key.names)):
        key.unsupported("method.targets takes names, not a pattern, so every projection gets an adapter")
        draft.set("method.targets", ["all"], note="in place of a pattern")
        return
    draft.set("method.targets", ["all" if name == "all-linear" else name for name in key.names], key)
    if set(key.names) & set(TABLES):
        draft.warn(f"In method.targets, {' and '.join(TABLES)} are trained whole, and get no adapter.")


def target_parameters(draft: Draft, key: Key) -> None:
    if all(EXPERTS in name or name in ("gate_up_proj", "down_proj") for name in key.names):
        draft.extend("method.targets", [EXPERTS], key)
    else:
        key.unsupported(f"of bare parameters, only the {EXPERTS} can be in method.targets")


def trained_whole(draft: Draft, key: Key) -> None:
    if tables := [name for name in key.names if name in TABLES]:
        draft.defaults({"method.targets": ["all"]})
        draft.extend("method.targets", tables, key)
    if len(tables) < len(key.names):
        key.unsupported(f"only {' and '.join(TABLES)} can be trained whole beside adapters")


@unless_off
def rank_stabilised(draft: Draft, key: Key) -> None:
    """rsLoRA divides by the rank's root, which another alpha does as well. Its row follows the rank's and alpha's."""
    rank = draft.value("method.rank", 16)
    alpha = draft.value("method.alpha", 2 * rank)
    draft.amend("method.alpha", round(alpha * math.sqrt(rank), 9), key, note=f"{alpha} x the root of the rank")


def alpha(draft: Draft, key: Key) -> None:
    draft.set("method.alpha", key.number if key.number % 1 else int(key.number), key)


@unless_off
def four_bits(draft: Draft, key: Key) -> None:
    """Its row follows the method's."""
    if draft.value("method", "full") == "full":
        key.unsupported("4-bit weights cannot be trained; method=qlora trains adapters on them")
    else:
        draft.amend("method", "qlora", key)
