"""A dry run of a run that has begun writes to a folder of its own. The script that it prints carries that over."""

import hashlib
import os
import shutil
from pathlib import Path

from shardwise.assets import cache_folder
from shardwise.config import Config
from shardwise.config.validate import read_config
from shardwise.files import drafted
from shardwise.launchers.scripts import rendered, write_script
from shardwise.run.folder import RunFolder
from shardwise.run.identity import check_same_inputs, check_same_settings
from shardwise.run.record import held_record

_SETTINGS = {"learned", "fingerprints", "inputs", "commits", "held_out_by", "moved_from", "predicted", "rung", "cut_at"}
_ADOPTED = "adopted"


def preview_folder(config: Config, fresh: bool) -> RunFolder:
    name = hashlib.sha256(os.fsencode(f"{fresh} {config.model_dump()}")).hexdigest()[:16]
    return RunFolder(cache_folder() / "dry-runs" / name)


def write_starter(preview: RunFolder, script: Path, run: RunFolder, fresh: bool) -> Path:
    """Beside `launch/`: a script with the same name and `#SBATCH` lines, that adopts the preview and goes on."""
    options = [line.removeprefix("#SBATCH ") for line in script.read_text().splitlines() if line.startswith("#SBATCH ")]
    values = {"preview": preview.path, "adopted": preview.path / _ADOPTED, "action": "restart" if fresh else "adopt"}
    (preview.path / _ADOPTED).unlink(missing_ok=True)
    text = rendered("preview.sh", folder=run.path, options=options, script=script.name, **values)
    return write_script(preview.path / script.name, text)


def adopt(preview: RunFolder, fresh: bool) -> None:
    """Does to the run what the command would have done without `--dry-run`."""
    config, planned = read_config(preview.config_file), preview.state()
    folder = RunFolder.of(config)
    if fresh:
        folder.move_aside()
    with held_record(folder) as record:
        state = planned if fresh else folder.state()
        check_same_settings(state, config)
        check_same_inputs(state, config, planned.fingerprints, planned.total_steps)
        record.prepared(state.model_copy(update=planned.model_dump(include=_SETTINGS)))
        if not folder.skeleton.exists():
            with drafted(folder.skeleton) as draft:
                shutil.copytree(preview.skeleton, draft)
        for needed in (folder.launch, folder.logs):
            needed.mkdir(exist_ok=True)
        for file in (preview.config_file, *preview.launch.iterdir()):
            with drafted(folder.path / file.relative_to(preview.path)) as draft:
                shutil.copy(file, draft)
        folder.stop_file.unlink(missing_ok=True)
    (preview.path / _ADOPTED).touch()
