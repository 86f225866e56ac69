"""Held-out examples as questions: the tokens before each one's last reply, exactly as training has them."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from shardwise.config import Config
from shardwise.data.prepare import held_out_sources, prepare_held_out
from shardwise.data.rows import Notes, counted
from shardwise.data.store import IS_GOOD, IS_PAIR, NO_LABEL, TokenSequence, TokenStore
from shardwise.data.template import Template, stable_template
from shardwise.data.thoughts import Thoughts
from shardwise.errors import UserError
from shardwise.evaluation.metrics import Metric, MetricError
from shardwise.spec.tables import REWARDS
from shardwise.stored.tokenizer import has_tokenizer, load_tokenizer

log = logging.getLogger(__name__)

_LEAST_NEW_TOKENS = {"exact_match": 32}
_LEAST_FOR_OTHER_METRICS = 256  # a right answer may take a longer way than its reference


class Question(BaseModel):
    set: str
    where: str  # in the user's data
    tokens: list[int]
    prompt: str  # the same, as text
    reference: str
    row: dict[str, Any] = {}  # only for a user's metric

    @property
    def key(self) -> str:
        return hashlib.sha256(np.array(self.tokens).tobytes()).hexdigest()[:16]


class Questions(BaseModel):
    items: list[Question]
    max_new_tokens: int
    end_ids: list[int]


class Reply(BaseModel):
    text: str
    reasoning: str = ""
    is_cut_short: bool = False


class ReplyReader:
    """References and answers become text in the same way."""

    def __init__(self, folder: Path, end_ids: Sequence[int]) -> None:
        self.tokenizer, self._end_ids = load_tokenizer(folder), end_ids
        self._thought_ends = Thoughts(Template(self.tokenizer, stable_template(self.tokenizer))).ends
        self._specials = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]

    def __call__(self, tokens: Sequence[int]) -> Reply:
        end = next((at for at, token in enumerate(tokens) if token in self._end_ids), len(tokens))
        whole = self.tokenizer.decode(tokens[:end])
        reasoning, text = "", self.tokenizer.decode(tokens[:end], skip_special_tokens=True)
        if mark := next((mark for mark in self._thought_ends if mark in whole), None):
            reasoning, _, text = whole.rpartition(mark)
            for special in self._specials:
                reasoning, text = reasoning.replace(special, ""), text.replace(special, "")
        return Reply(text=text.strip(), reasoning=reasoning.strip(), is_cut_short=end == len(tokens))


def make_questions(config: Config, store: TokenStore, tokenizer: Path, end_ids: list[int]) -> Questions | None:
    """None where the settings ask for no answers. The metric is tried here, so that it fails before any launch."""
    _check_rewards(config, store)
    if not (setting := config.eval.used_metric):
        return None
    metric = Metric(setting)
    if not has_tokenizer(tokenizer):
        raise UserError(f"{config.model.name} has no tokenizer, so its answers cannot be read. Set eval.generate=0.")
    if metric.is_users or config.data.train_on == "all":
        store = _read_again(config, store)
    read, spans = ReplyReader(tokenizer, end_ids), _last_replies(store, config.data.max_length, end_ids)
    chosen = list(_in_turn(store, spans))[: config.eval.generate if isinstance(config.eval.generate, int) else None]
    if not chosen:
        raise UserError(
            "eval.generate needs held-out rows with a prompt and a whole reply, and these have none. "
            "For raw text, the loss is the score: leave eval.generate and eval.metric out."
        )
    rows = _rows(config, {store.origin(index) for index, _ in chosen}) if metric.is_users else {}
    items = []
    for index, name in sorted(chosen):
        tokens, span, where = _answered(store, index).tokens.tolist(), spans[index], store.origin(index)
        prompt = tokens[: span.start]
        texts = {"prompt": read.tokenizer.decode(prompt), "reference": read(tokens[span]).text}
        place = where or f"held-out example {index + 1}"
        items.append(Question(set=name, where=place, tokens=prompt, row=rows.get(place, {}), **texts))
    try:
        for each in items[:1] if metric.is_users else items:
            metric(each.reference, each.reference, each.row, each.where)
    except MetricError as error:
        raise UserError(
            f"{error} It was tried with that row's reference as the answer." if rows else str(error)
        ) from None
    longest = max(span.stop - span.start for span in spans.values())
    most = config.eval.max_new_tokens or max(2 * longest, _LEAST_NEW_TOKENS.get(setting, _LEAST_FOR_OTHER_METRICS))
    return Questions(items=items, max_new_tokens=most, end_ids=end_ids)


def _check_rewards(config: Config, store: TokenStore) -> None:
    """A user's own objective takes any rows, and only pairs have rewards to compare."""
    if not config.objective.file or config.eval.selected.partition("/")[0].removeprefix("eval_") not in REWARDS:
        return
    if singles := [index for index in range(len(store)) if IS_PAIR not in store.numbers(index)]:
        raise UserError(
            f"eval.select={config.eval.select} is measured on pairs, and a held-out row is not one "
            f"({store.place(singles[0])}). Set eval.select=eval_loss, or name a metric with eval.metric."
        )


def _read_again(config: Config, store: TokenStore) -> TokenStore:
    """From the files as they are now, whose rows a metric gets; and with labels that show where the reply begins."""
    again = prepare_held_out(config)[1]
    if again.fingerprint() != store.fingerprint():
        raise UserError(
            "The answers need the held-out rows themselves, and the files no longer give the run's held-out tokens. "
            "Put the files back, or score the run with `shardwise evaluate RUN data.eval_path=FILE`."
        )
    if config.data.train_on != "all":
        return again
    return prepare_held_out(config.replace({"data.train_on": "last_reply"}))[1]


def _last_replies(store: TokenStore, max_length: int, end_ids: list[int]) -> dict[int, slice]:
    spans, truncated = {}, 0
    for index in (index for index in range(len(store)) if store.numbers(index).get(IS_GOOD, True)):
        sequence = _answered(store, index)
        span = _last_labels(sequence)
        is_truncated = span.stop == max_length and sequence.tokens[-1] not in end_ids
        truncated += is_truncated and span.start > 1
        if span.start > 1 and not is_truncated:  # raw text has labels from its start
            spans[index] = span
    if truncated:
        log.warning("Not asked, as data.max_length cuts the reply: %s.", counted(truncated, "held-out example"))
    return spans


def _answered(store: TokenStore, index: int) -> TokenSequence:
    """The sequence with the reply that an answer is compared with: of a pair, the chosen one."""
    return store[index][0 if IS_PAIR in store.numbers(index) else -1]


def _last_labels(sequence: TokenSequence) -> slice:
    end = int(np.flatnonzero(sequence.labels != NO_LABEL)[-1]) + 1
    return slice(int(np.flatnonzero(sequence.labels[:end] == NO_LABEL).max(initial=-1)) + 1, end)


def _in_turn(store: TokenStore, spans: dict[int, slice]) -> Iterator[tuple[int, str]]:
    """From each set in turn, and shuffled, since files are often sorted. A larger sample begins with the same ones."""
    by_set = []
    for name, examples in store.sets().items():
        once = {(store.origin(at) or at, _answered(store, at).tokens.tobytes()): at for at in examples if at in spans}
        by_set.append([(int(at), name) for at in np.random.RandomState(0).permutation(list(once.values()))])
    return filter(None, chain.from_iterable(zip_longest(*by_set)))


def _rows(config: Config, places: set[str | None]) -> dict[str, dict[str, Any]]:
    return {
        row.where: json.loads(json.dumps(row.fields, default=str))
        for located in held_out_sources(config.data)
        for file in located.files
        for row in located.rows(file, config.data.columns, Notes())
        if row.where in places
    }
