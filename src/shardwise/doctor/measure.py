"""The short job that tests and measures the devices, by the launch path of training."""

import json
import logging
import os
import shlex
import time
import uuid
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from shardwise.config import Config
from shardwise.doctor import measurements
from shardwise.doctor.finding import Finding
from shardwise.doctor.measurements import Measured
from shardwise.errors import UserError
from shardwise.files import typed_path, write_atomically
from shardwise.hardware.target import with_target
from shardwise.launchers.ending import launch_facts
from shardwise.launchers.once import start_once
from shardwise.launchers.program import Program
from shardwise.launchers.slurm.partitions import on_cluster
from shardwise.run.lifecycle import judge

log = logging.getLogger(__name__)

CONNECT_SECONDS = "180"
CONNECTION_ADVICE = (
    "Check cluster.setup, cluster.host_suffix, and NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME in cluster.env."
)

_MODULE = "shardwise.doctor.measure_rank"
_MINUTES = 10
_POLL_SECONDS = 0.2


def measure_nodes(config: Config, is_local: bool, sheet: Path | None) -> Iterator[Finding]:
    folder = new_folder(config)
    sheet = typed_path(sheet or folder / "hardware.yaml")
    if sheet.suffix not in (".yaml", ".yml"):
        raise UserError(f"--output {sheet.name} must end in .yaml, or hardware= would not take it.")
    if os.path.lexists(sheet) and not (
        sheet.is_file() and sheet.read_bytes().startswith(measurements.SHEET_HEADING.encode())
    ):
        raise UserError(f"--output {sheet} exists, and is not a sheet that `doctor` wrote. Choose another name.")
    config = with_target(config if is_local else on_cluster(config))
    env = {"SHARDWISE_CONNECT_SECONDS": CONNECT_SECONDS} | config.cluster.env
    config = config.replace({"cluster.env": env, "cluster.time": str(_MINUTES)})
    make_folder(folder / "logs")
    make_folder(sheet.parent, "--output")
    write_atomically(folder / "config.yaml", config.to_yaml())
    output = _run(Program(config, folder, _MODULE), is_local)

    started = {rank: json.loads(text) for rank, text in _by_rank(folder, "started").items()}
    yield from measurements.of_nodes({each["host"]: each["findings"] for each in started.values() if each["findings"]})
    measured = [Measured.model_validate_json(text) for text in _by_rank(folder, "measured").values()]
    if len(measured) < config.world_size:
        absent = ", ".join(str(rank) for rank in range(config.world_size) if rank not in started)
        what = f"ranks {absent} never started" if absent else "all started, but the collectives did not finish"
        fix = f"{CONNECTION_ADVICE} The log is {output}"
        yield Finding("failed", "ranks", f"{what}: {cause_of_failure(folder, output)}", fix)
        return
    yield from measurements.of_speeds(config, measured)
    write_atomically(sheet, measurements.hardware_sheet(config, measured))
    yield Finding("ok", "hardware sheet", str(sheet), shlex.join(["shardwise", "plan", f"hardware={sheet}"]))


def cause_of_failure(folder: Path, log: Path) -> str:
    return judge(launch_facts(folder, log)).message or "it was stopped"


def new_folder(config: Config) -> Path:
    """Beside the runs, where the nodes can see it."""
    return Path(config.run.dir or ".").parent / f"doctor-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"


def make_folder(path: Path, setting: str = "run.dir") -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {error.filename}: {error.strerror}. Change {setting}.") from None


def _by_rank(folder: Path, stage: str) -> dict[int, str]:
    return dict(sorted((int(path.stem.split("-")[1]), path.read_text()) for path in folder.glob(f"{stage}-*.json")))


def _run(program: Program, is_local: bool) -> Path:
    """Returns the log. A job has its time limit from SLURM."""
    started, deadline, ending = start_once(program, is_local), time.monotonic() + 60 * _MINUTES, None
    try:
        while not (ending := started.ending()):
            if is_local and time.monotonic() > deadline:
                log.warning("The measurement has not ended after %d minutes, and is given up.", _MINUTES)
                break
            time.sleep(_POLL_SECONDS)
    finally:
        if is_local or not ending:
            started.stop()
    return started.log
