"""What a run reads. One that has begun goes on with what it recorded, whatever has happened around it."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardwise.config import Config
from shardwise.config.compose import namesakes
from shardwise.data.prepare import prepare, source_files, sources_fingerprint
from shardwise.data.prepared import ORDER, PreparedData, is_tabled, recorded_data
from shardwise.data.sources.locate import files_on_disk
from shardwise.data.sources.request import requests
from shardwise.data.store import TokenData
from shardwise.errors import UserError
from shardwise.run.folder import RunFolder
from shardwise.run.identity import LOCATION_KEYS, changed_keys
from shardwise.run.paths import follow_move, local_paths
from shardwise.run.state import RunState
from shardwise.spec.architecture import Architecture
from shardwise.stored import hub
from shardwise.stored.describe import folder_architecture, model_architecture
from shardwise.stored.hub import COMMIT

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    architecture: Architecture
    data: PreparedData | None = None  # None where a job is to tokenise it
    fingerprints: dict[str, str] = field(default_factory=dict)
    commits: dict[str, str] = field(default_factory=dict)
    first_release: bool = False
    weights: Path | None = None  # None until they are fetched, which a dry run does not do

    @property
    def tokens(self) -> TokenData | None:
        return self.data.tokens if self.data else None


def find_run(config: Config) -> Config:
    """A default folder is named after its inputs' paths, so a moved project's run is there under another name."""
    folder = RunFolder.of(config)
    if folder.exists():
        return follow_move(config, folder.last_place(), folder.path)
    # The first release left a source that was written as a mapping out of the name.
    maybe_misnamed = isinstance(config.data.path, list) and len(config.data.path) == 1
    for other in map(RunFolder, namesakes(folder.path)):
        try:
            if other.exists() and not changes(other, config) and (other.earlier_places() or maybe_misnamed):
                return config.replace({"run.dir": str(other.path)})
        except UserError as error:
            log.warning("If %s is this run, moved here, name it as run.dir. %s", other.path, error)
    return config


def changes(folder: RunFolder, config: Config) -> set[str]:
    """The learned settings that are not the run's, wherever it has been."""
    state, places = folder.state(), [Path(place) for place in folder.earlier_places()] or [folder.path]
    return set.intersection(*(changed_keys(state, config, place, folder.path) for place in places))


def input_paths(config: Config) -> list[Path]:
    """All that the run reads on this disk."""
    return [*map(Path, local_paths(config.learned())), *data_files(config)]


def data_files(config: Config) -> list[Path]:
    """The local files of the data. Empty if a source cannot be located, which a run that has begun can do without."""
    with suppress(UserError):
        return files_on_disk(config.data)
    return []


def with_model_commit(config: Config, state: RunState | None) -> Config:
    """The Hub's cache names a model's folder after its commit."""
    if not state:
        return config
    model, commit = config.model, Path(state.inputs.get("weights", "")).name
    is_same = model.name == state.learned.get("model.name") and not Path(model.name).is_absolute()
    if is_same and model.revision in (None, state.learned.get("model.revision")) and COMMIT.fullmatch(commit):
        return config.replace({"model.revision": commit})
    return config


def read_inputs(config: Config, begun: RunState | None, first_release: bool = False) -> Inputs:
    """Whether they are still the run's is for `check_same_inputs` to say."""
    sources: str | None
    architecture = model_architecture(config.model)
    if not begun:
        sources = sources_fingerprint(config, first_release)  # first, since a file may change while it is tokenised
        data = prepare(config, first_release, tabled=first_release)
        return Inputs(architecture, data, _fingerprints(data, sources), data.commits, first_release)
    data, sources = _continued_data(config, begun)
    commits = begun.commits | data.commits
    return Inputs(architecture, data, _fingerprints(data, sources), commits, begun.held_out_by == "tokens")


def run_data(folder: RunFolder) -> PreparedData:
    """The tokens that a run began with: made again from its files, if they are gone."""
    state = folder.state()
    if kept := recorded_data(folder, state):
        return kept
    config = _with_data_commits(with_model_commit(folder.config(), state), state)
    data = prepare(config, state.held_out_by == "tokens", is_tabled(state))
    if data.fingerprint != state.fingerprints.get("data"):
        raise UserError(
            f"The tokens of {folder.path} are gone, and its files now give others. "
            "Put the files back, or name the data to score it on: data.eval_path=FILE."
        )
    return data


def with_weights(config: Config, inputs: Inputs, *, download: bool) -> Inputs:
    if not (weights := hub.weights_folder(config.model) if download else hub.weights_on_disk(config.model)):
        return inputs
    fingerprints = inputs.fingerprints | {"model": hub.weights_fingerprint(weights)}
    return replace(
        inputs, architecture=folder_architecture(weights, config.model), weights=weights, fingerprints=fingerprints
    )


def _fingerprints(data: PreparedData, sources: str | None) -> dict[str, str]:
    summary = data.summary
    found = {"data": data.fingerprint, "train": summary.train_fingerprint, "held_out": summary.eval_rows}
    found |= {"sources": sources} | ({} if data.tokens.train.reading.tabled else ORDER)
    return {name: value for name, value in found.items() if value}


def _continued_data(config: Config, state: RunState) -> tuple[PreparedData, str | None]:
    """The recorded tokens unless their files have changed, and the files' fingerprint if they are known to match."""
    folder, sources = RunFolder.of(config), None
    kept, recorded = recorded_data(folder, state), state.fingerprints.get("sources")
    same_places = not changes(folder, config) & set(LOCATION_KEYS) - {"model.revision"}
    try:
        sources = sources_fingerprint(config, is_tabled(state))
        if kept and sources == recorded:
            return kept, sources
        data = prepare(_with_data_commits(config, state), state.held_out_by == "tokens", is_tabled(state))
    except UserError as error:
        if not (kept and same_places and (not sources or (not recorded and _predate(config, kept)))):
            raise
        log.warning("The run resumes on the tokens that it began with. A new one would be refused: %s", error)
        return kept, None
    if kept and same_places and not recorded and data.fingerprint != kept.fingerprint and _predate(config, kept):
        log.warning("The run resumes on the tokens that it began with. Its data now gives others; --fresh uses those.")
        return kept, None
    return data, sources


def _predate(config: Config, tokens: PreparedData) -> bool:
    """The first release kept no fingerprint of the files, so only their times tell an edit from an upgrade."""
    made = (tokens.folder / "summary.json").stat().st_mtime
    return all(file.stat().st_mtime <= made for file in source_files(config))


def _with_data_commits(config: Config, state: RunState) -> Config:
    if not state.commits or config.data.revision not in (None, state.learned.get("data.revision")):
        return config
    entries: dict[str, list[dict[str, object]]] = {}
    for request in requests(config.data):
        source, commit = request.source, state.commits.get(request.source.path)
        pinned = {"revision": commit} if commit and source.revision in (None, config.data.revision) else {}
        entries.setdefault(f"data.{request.key}", []).append(source.model_dump() | pinned)
    return config.replace(entries)
