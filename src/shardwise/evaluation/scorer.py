"""All ranks score a model together. Each copy of it takes a batch in each round, and every round is written down."""

import gc
import logging
import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.reader import read_weights
from shardwise.config import Config
from shardwise.data.rows import counted
from shardwise.engines.ranks import Ranks
from shardwise.errors import RunError, UserError, first_line, is_out_of_memory
from shardwise.evaluation.questions import Question, ReplyReader
from shardwise.evaluation.task import Subject, Task, Work
from shardwise.hardware.machine import free_host_bytes
from shardwise.model.batched import greedy, padding_fault, summed_losses
from shardwise.model.build import read_model
from shardwise.model.inference import Room, empty_for_inference, load_for_inference, weight_bytes
from shardwise.units import GIB

log = logging.getLogger(__name__)

Item = TypeVar("Item")

_WEIGHTS_SHARE = 0.7  # of a device's free memory; the rest is for the batch
_MOST_PROMPTS = {"cpu": 32, "cuda": 256}
_LOSS_TOKENS = {"cpu": 1024, "cuda": 8192}  # in a batch; each may have its logits
_MOST_MASK_ENTRIES = 2**26
_LOG_EVERY_SECONDS = 30


class ScoringError(RunError):
    """Raised on all ranks alike, so they can still save together."""


class Scorer:
    def __init__(self, config: Config, ranks: Ranks, task: Task, between_rounds: Callable[[], None]) -> None:
        """`between_rounds` is called on all ranks alike, and may raise."""
        self._config, self._ranks, self._task, self._between_rounds = config, ranks, task, between_rounds
        self._blueprint, self._stored = read_model(config, task.base, task.skeleton)
        self._model: Any = None
        self._dataset = task.dataset
        self._holders: Sequence[int] = ()  # the ranks with a copy
        self._spare_bytes = 0.0

    def score(self, subject: Subject, *, losses: bool = True) -> None:
        """Does what is not done yet."""
        ranks, task = self._ranks, self._task
        examples, questions = ranks.from_main(task.left(subject) if ranks.is_main else None)
        examples = examples if losses else []
        if not (questions or examples):
            return
        counts = {"example": len(examples), "answer": len(questions)}
        log.info("Scoring %s: %s.", subject, " and ".join(counted(n, what) for what, n in counts.items() if n))
        try:
            self._load(subject)
            if examples:
                self._in_rounds(subject, "examples", self._loss_batches(examples), self._losses)
            if questions:
                self._in_rounds(subject, "answers", self._prompt_batches(questions), self._answers)
        finally:
            self._model = None
            _free_memory()

    def _load(self, subject: Subject) -> None:
        """A model that is too large for one device takes its neighbours', whose ranks then only wait."""
        config, ranks, method = self._config, self._ranks, self._config.method
        if self._task.is_of_adapter:
            config = config.replace({"model.adapter": None})
        with_adapters = method.adapters and bool(subject.weights or method.spec.quantised or config.model.adapter)
        model = empty_for_inference(self._blueprint, with_adapters)
        _free_memory()
        ranks.maximum(0)  # so that all have freed theirs
        free, on_host = map(min, zip(*ranks.gather(self._free_bytes()), strict=True))
        on_node, size = int(config.cluster.devices), weight_bytes(model)
        each = min(on_node, math.ceil(size / max(1, _WEIGHTS_SHARE * free)))
        self._holders = [rank for rank in range(ranks.size) if rank % on_node in range(0, on_node - each + 1, each)]
        self._spare_bytes = max(free - size / each, (1 - _WEIGHTS_SHARE) * free)

        def load() -> int:
            is_gpu, first = ranks.device.type == "cuda", ranks.device.index
            devices = [torch.device("cuda", first + more) if is_gpu else ranks.device for more in range(each)]
            room = Room([(device, _WEIGHTS_SHARE * free) for device in devices], _WEIGHTS_SHARE * on_host * each)
            source: Any = subject.weights
            source = Checkpoint(source) if source and (source / "manifest.json").is_file() else source
            weights = read_weights(config, self._stored, source)
            self._model = model
            return load_for_inference(model, self._blueprint, weights, room)

        if offloaded := max(self._by_holders(load)):
            log.warning(
                "%d of the model's %d layers have no room on the devices, and are loaded each time they run. "
                "The result is the same, but slower.",
                *(offloaded, self._blueprint.architecture.depth),
            )

    def _free_bytes(self) -> tuple[float, float]:
        """Of this rank's device, and its share of the host's memory besides."""
        device, on_node = self._ranks.device, int(self._config.cluster.devices)
        on_host = free_host_bytes(on_node) / on_node
        stated = (self._config.hardware.memory_gib or math.inf) * GIB
        if device.type == "cpu":
            return min(stated, on_host), 0
        return max(0, min(stated - torch.cuda.memory_allocated(device), torch.cuda.mem_get_info(device)[0])), on_host

    def _loss_batches(self, examples: list[int]) -> list[list[int]]:
        most = _LOSS_TOKENS[self._ranks.device.type]
        sizes = {at: sum(len(sequence.tokens) for sequence in self._dataset[at].scored) for at in examples}
        return list(_batches(examples, sizes.__getitem__, lambda length: most // length))

    def _prompt_batches(self, questions: list[Question]) -> list[list[Question]]:
        model, new = self._blueprint.architecture, self._most_new(0)
        longest = max(len(question.tokens) for question in questions)
        can_pad = not model.length_dependent_rope and self._most_new(longest) == new
        if can_pad and (
            faults := [*filter(None, self._by_holders(lambda: padding_fault(self._model, questions[0].tokens)))]
        ):
            log.warning("Only prompts of equal length are answered together. With padding, %s.", faults[0])
            can_pad = False
        # Keys and values as if no heads shared them, and one layer's activations.
        token_bytes = self._blueprint.compute_dtype.itemsize * model.hidden * (2 * model.depth + 16)
        most = min(_MOST_PROMPTS[self._ranks.device.type], math.ceil(len(questions) / len(self._holders)))

        def at_once(length: int) -> int:
            return min(most, int(self._spare_bytes / token_bytes) // (length + new), _MOST_MASK_ENTRIES // length**2)

        return list(_batches(questions, lambda question: len(question.tokens), at_once, can_pad))

    def _most_new(self, prompt_length: int) -> int:
        assert self._task.questions
        model, most = self._blueprint.architecture, self._task.questions.max_new_tokens
        return min(most, model.positions - prompt_length) if model.has_position_table and model.positions else most

    def _losses(self, examples: list[int]) -> Work:
        items = self._dataset.items(examples)
        sequences = [sequence for item in items for sequence in item.scored]
        alone = self._blueprint.architecture.length_dependent_rope
        groups = [[sequence] for sequence in sequences] if alone else [sequences]
        losses = iter([loss for group in groups for loss in summed_losses(self._model, group)])
        return Work(losses={item.index: [next(losses) for _ in item.scored] for item in items})

    def _answers(self, questions: list[Question]) -> Work:
        assert self._task.questions
        prompts = [question.tokens for question in questions]
        new = greedy(self._model, prompts, self._most_new(len(prompts[0])), self._task.questions.end_ids)
        return Work(replies={each.key: self._read(tokens) for each, tokens in zip(questions, new, strict=True)})

    @cached_property
    def _read(self) -> ReplyReader:
        assert self._task.questions
        return ReplyReader(self._task.tokenizer, self._task.questions.end_ids)

    def _in_rounds(
        self, subject: Subject, what: str, batches: list[list[Item]], work: Callable[[list[Item]], Work]
    ) -> None:
        ranks, done, total, logged_at = self._ranks, 0, sum(map(len, batches)), time.monotonic()
        for start in range(0, len(batches), len(self._holders)):
            self._between_rounds()
            taken = dict(zip(self._holders, batches[start:], strict=False))
            results = self._by_holders(partial(_within_memory, work, taken.get(ranks.rank, [])))
            for result in (result for each in results for result in each) if ranks.is_main else ():
                self._task.add(subject, result)
            done += sum(map(len, taken.values()))
            if done < total and time.monotonic() - logged_at > _LOG_EVERY_SECONDS:
                logged_at = time.monotonic()
                log.info("Scoring %s: %d of %d %s.", subject, done, total, what)

    def _by_holders(self, call: Callable[[], Any]) -> list[Any]:
        """Each holder's result, on all ranks. One's failure is raised on all."""
        result = failure = None
        try:
            result = call() if self._ranks.rank in self._holders else None
        except Exception as error:
            if not (is_ours := isinstance(error, UserError)):
                traceback.print_exc()
            failure = (
                str(error)
                if is_ours
                else f"Scoring failed on rank {self._ranks.rank}: {type(error).__name__}: {first_line(error)}"
            )
        outcomes = self._ranks.gather((result, failure))
        if failure := next((failure for _, failure in outcomes if failure), None):
            raise ScoringError(failure)
        return [outcomes[rank][0] for rank in self._holders]


def _batches(
    items: list[Item], length: Callable[[Item], int], at_once: Callable[[int], int], can_pad: bool = True
) -> Iterator[list[Item]]:
    """The longest first, so that little is padded and a lack of memory shows at once."""
    batch: list[Item] = []
    for item in sorted(items, key=length, reverse=True):
        if batch and (len(batch) >= at_once(length(batch[0])) or not (can_pad or length(item) == length(batch[0]))):
            yield batch
            batch = []
        batch.append(item)
    yield batch


def _within_memory(work: Callable[[list[Item]], Work], batch: list[Item]) -> list[Work]:
    try:
        return [work(batch)] if batch else []
    except Exception as error:
        if len(batch) == 1 or not is_out_of_memory(error):
            raise
    _free_memory()
    return _within_memory(work, batch[: len(batch) // 2]) + _within_memory(work, batch[len(batch) // 2 :])


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
