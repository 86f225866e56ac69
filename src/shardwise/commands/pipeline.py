"""From a config to a run that can start: check, inputs, plan. `write.py` and the launchers take it from there.

`train`, `submit`, a dry run and each trial of a sweep all go this way. Nothing here writes to the run folder.
"""

import logging
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from shardwise.checkpoint.format import list_checkpoints
from shardwise.commands.base_model import check_weights
from shardwise.commands.inputs import Inputs, input_paths, read_inputs, with_model_commit, with_weights
from shardwise.commands.preflight import check_devices, check_disk, check_method
from shardwise.commands.preview import preview_folder, write_starter
from shardwise.commands.training_program import Training
from shardwise.config import Config
from shardwise.config.rules import check_rules
from shardwise.data.dataset import Dataset
from shardwise.data.prepare import check_sources
from shardwise.data.steps import Steps, step_size
from shardwise.data.store import TokenStore
from shardwise.errors import UnrunnableError, UserError
from shardwise.evaluation.metrics import Metric
from shardwise.evaluation.questions import Questions, make_questions
from shardwise.hardware.target import keeping_fp32
from shardwise.launchers.slurm.batch_scripts import job_options
from shardwise.launchers.slurm.options import Options
from shardwise.objectives import create_objective
from shardwise.planner import advice
from shardwise.planner.disk import Disk
from shardwise.planner.resolve import Resolved, resolve
from shardwise.run.folder import RunFolder
from shardwise.run.identity import check_same_inputs, check_same_settings, check_skipped_steps, file_fingerprints
from shardwise.run.lock import RunLock
from shardwise.run.record import Record
from shardwise.run.state import RunState
from shardwise.stored.describe import model_architecture
from shardwise.stored.quantisation import warn_if_begun_without_scales
from shardwise.units import GIB

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    asked: Config  # with its `auto` values
    inputs: Inputs
    resolved: Resolved
    total_steps: int | None  # None until a job has tokenised the data
    fresh: bool
    finished: bool  # there is nothing left to do
    preview: RunFolder | None  # where a dry run writes, if the run has begun
    moved_from: list[str]  # outlives `--fresh`, since the folder keeps its name
    questions: Questions | None = None  # where answers are generated
    rung: int | None = None  # of a halving sweep

    @property
    def config(self) -> Config:
        return self.resolved.config

    @property
    def pinned(self) -> Config:
        """As asked, but with the commit of the model that the run began on."""
        return self.asked.model_copy(update={"model": self.config.model})

    @property
    def folder(self) -> RunFolder:
        return RunFolder.of(self.asked)

    @property
    def written_to(self) -> RunFolder:
        return self.preview or self.folder

    @property
    def disk(self) -> Disk:
        store = self.inputs.tokens.train if self.inputs.tokens else None
        return Disk.of(self.config, self.resolved.prediction.checkpoint_gib * GIB, store)

    @property
    def job_options(self) -> Options:
        return job_options(self.config, self.resolved.prediction)

    def announce(self) -> None:
        log.info(self.resolved.summary)
        for line in (
            advice.packing(self.config, model := self.inputs.architecture),
            *advice.objective(self.config, model),
            *advice.caveats(model),
        ):
            log.info(line)
        log.info("%d steps of %s, in %s", self.total_steps, step_size(self.asked), self.folder.path)

    def program(self, record: Record) -> Training:
        architecture, tokens = self.inputs.architecture, self.inputs.tokens
        return Training(
            self.config, record.folder.path, asked=self.pinned, architecture=architecture, tokens=tokens, record=record
        )

    def starter(self, script: str) -> Path:
        """What the user runs, for one of the scripts that were written to `launch/`."""
        written = self.written_to.launch / script
        return write_starter(self.preview, written, self.folder, self.fresh) if self.preview else written


class Pipeline:
    """What several runs have in common is worked out once, so a sweep is a loop over `prepare`."""

    def __init__(self, *, dry_run: bool = False, fresh: bool = False, first_release: bool = False) -> None:
        """With `first_release`, new runs hold rows out as that did."""
        self.dry_run, self.fresh, self._first_release = dry_run, fresh, first_release
        self._checked_sources: set[Hashable] = set()
        self._architecture = cache(model_architecture)
        self._inputs: dict[Hashable, Inputs] = {}
        self._weights: dict[Hashable, Inputs] = {}
        self._files: dict[Hashable, dict[str, str]] = {}
        self._questions: dict[Hashable, Questions | None] = {}

    def prepare(self, asked: Config, *, tokenise: bool = True) -> PreparedRun:
        """Checks a run, reads its inputs and plans it. Cheap checks come first; weights only for a run that fits."""
        folder, begun = RunFolder.of(asked), self.check_folder(asked)
        pinned = with_model_commit(asked, begun)
        pinned = keeping_fp32(pinned, folder.config()) if begun else pinned
        self._check_settings(pinned, begun)
        inputs = self._read_inputs(pinned, begun, tokenise)

        total_steps = Steps.of(inputs.tokens.train, asked.train).total if inputs.tokens else None
        finished = bool(begun and total_steps and folder.is_finished(total_steps, asked.eval))
        if pinned.objective.file and inputs.tokens and not begun:
            from shardwise.objectives.own import try_out

            try_out(pinned.objective, Dataset.for_training(pinned, inputs.tokens.train))
        questions = None if finished else self._ask(pinned, inputs)
        if total_steps and not finished:
            skips = {"run.skip_steps": self.steps_to_skip(asked, begun, total_steps)}
            asked, pinned = asked.replace(skips), pinned.replace(skips)
        with unrunnable():
            if begun:
                check_devices(pinned, only_warn=self.dry_run or finished)
            resolved = self.plan(pinned, inputs)
        planned_for, inputs = inputs.architecture, self._with_weights(pinned, begun, inputs)
        inputs = replace(inputs, fingerprints=inputs.fingerprints | self._file_fingerprints(pinned))
        if inputs.architecture != planned_for:  # a preset's files, or its tie, show only once it is downloaded
            with unrunnable():
                resolved = self.plan(pinned, inputs)

        preview = preview_folder(resolved.config, self.fresh) if self.dry_run and folder.has_begun() else None
        places = folder.earlier_places()
        run = PreparedRun(asked, inputs, resolved, total_steps, self.fresh, finished, preview, places, questions)
        _check_against_the_folder(run, begun)
        return run

    def check_sources(self, asked: Config) -> None:
        """Refuses data files that cannot be read, unless the run has begun and has its tokens."""
        key = asked.tokens_key
        if key not in self._checked_sources and (self.fresh or not RunFolder.of(asked).has_begun()):
            check_sources(asked)
            self._checked_sources.add(key)

    def check_folder(self, asked: Config) -> RunState | None:
        """Returns the state of the run that is to be continued, if there is one."""
        folder = RunFolder.of(asked)
        if not self.fresh:
            folder.check_no_script()
        self.check_sources(asked)
        if not os.path.lexists(folder.path):
            return None
        if self.fresh and folder.exists():
            folder.check_movable(input_paths(asked))
        folder.check_usable(input_paths(asked))
        RunLock(folder.path).check_free()
        if begun := None if self.fresh else begun_run(folder):
            check_same_settings(begun, asked)
        return begun

    def steps_to_skip(self, asked: Config, begun: RunState | None, total_steps: int) -> list[int] | None:
        return asked.run.skip_steps

    def plan(self, config: Config, inputs: Inputs) -> Resolved:
        return resolve(config, inputs.tokens, inputs.architecture)

    def _check_settings(self, config: Config, begun: RunState | None) -> None:
        architecture = self._architecture(config.model)
        with unrunnable():
            check_rules(config)
            check_method(config, architecture)
            if not begun:
                check_devices(config, only_warn=self.dry_run)
        if config.eval.used_metric and not begun:
            Metric(config.eval.used_metric)  # before anything slow
        if config.objective.file:
            create_objective(config.objective)

    def _ask(self, config: Config, inputs: Inputs) -> Questions | None:
        if not (data := inputs.data) or not (store := data.tokens.eval):
            return None
        _check_selected_set(config, store)
        if (key := (config.tokens_key, config.eval, data.fingerprint)) not in self._questions:
            self._questions[key] = make_questions(config, store, data.folder / "tokenizer", data.end_token_ids)
        return self._questions[key]

    def _read_inputs(self, config: Config, begun: RunState | None, tokenise: bool) -> Inputs:
        if not tokenise:
            return Inputs(self._architecture(config.model))
        key = config.tokens_key, begun and tuple(begun.fingerprints.items())  # a begun run keeps its own tokens
        if key not in self._inputs:
            self._inputs[key] = read_inputs(config, begun, self._first_release)
        return self._inputs[key]

    def _file_fingerprints(self, config: Config) -> dict[str, str]:
        if (key := (config.model.adapter, config.objective.file)) not in self._files:
            self._files[key] = file_fingerprints(config)
        return self._files[key]

    def _with_weights(self, config: Config, begun: RunState | None, inputs: Inputs) -> Inputs:
        key = config.tokens_key, config.method, bool(begun), tuple(inputs.fingerprints.items())
        if key not in self._weights:
            self._weights[key] = inputs = with_weights(config, inputs, download=bool(begun) or not self.dry_run)
            if inputs.weights and not begun:
                check_weights(config, inputs.weights, inputs.data)
            elif not inputs.weights and inputs.data:
                log.warning(
                    "A dry run does not download weights. "
                    "Before you start run.sh by hand, run `hf download %s` and repeat this command.",
                    config.model.name,
                )
        return self._weights[key]


@contextmanager
def unrunnable() -> Iterator[None]:
    """What is refused in the block is down to this run's settings, and not to a missing file or a typing mistake."""
    try:
        yield
    except UserError as error:
        raise UnrunnableError(str(error)) from None


def begun_run(folder: RunFolder) -> RunState | None:
    """The state of the run in a folder, if that has anything to lose."""
    if not folder.exists():
        return None
    state = folder.state()
    for checkpoint in list_checkpoints(folder.checkpoints):
        checkpoint.manifest()  # refuses a newer format
    return state if folder.has_begun() else None


def _check_selected_set(config: Config, store: TokenStore) -> None:
    field, _, name = config.eval.selected.partition("/")
    if name and (name not in (sets := list(store.sets())) or len(sets) == 1):
        choices = ", ".join([field, *(f"{field}/{each}" for each in sets if len(sets) > 1)])
        raise UserError(f"eval.select={config.eval.select} names none of several held-out sets. Choose from {choices}.")
    if (
        name
        and config.eval.selects_by_answers
        and isinstance(config.eval.generate, int)
        and config.eval.generate < len(sets)
    ):
        raise UserError(f"eval.generate={config.eval.generate} is too few for {len(sets)} held-out sets. Raise it.")


def _check_against_the_folder(run: PreparedRun, begun: RunState | None) -> None:
    folder, total_steps = run.folder, run.total_steps
    if begun and total_steps:
        check_same_inputs(begun, run.asked, run.inputs.fingerprints, total_steps)
    if run.finished:
        return
    if begun:
        _check_checkpoints(folder, begun)
        if run.asked.objective.spec.has_reference and folder.saved_step() and not folder.reference_pieces():
            raise UserError(f"{folder.reference} is gone, and the weights have moved on. Restore it, or add --fresh.")
        warn_if_begun_without_scales(folder.skeleton)
    if total_steps:
        check_skipped_steps(begun or RunState(), run.asked, folder.saved_step() if begun else 0, total_steps)
    check_disk(run.resolved, folder, total_steps, run.disk)


def _check_checkpoints(folder: RunFolder, state: RunState) -> None:
    """Workers share the checksums. A finished run's are read here, so that a launch that cannot work leaves it so."""
    checkpoints, has_model = list_checkpoints(folder.checkpoints), folder.model.is_dir()
    if not checkpoints and state.step:
        problem = "its checkpoints are gone"
    elif has_model and checkpoints and all(damage := [each.damage(each.files()) for each in checkpoints]):
        problem = f"its checkpoints are damaged ({checkpoints[0].path.name}: {damage[0]})"
    else:
        return
    from_model = f", or train on in another run.dir with model={folder.model}" if has_model else ""
    raise UserError(
        f"{folder.path} had reached step {state.step}, but {problem}. "
        f"Restore them, start again with --fresh{from_model}."
    )
