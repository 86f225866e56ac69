"""What each rank of a user's script runs: `python -m shardwise.worker.script RUN`, which acts as `python SCRIPT ...`.

torchrun cannot be given the script itself, since it rewrites `$$` and `${local_rank}` in arguments.
"""

import atexit
import ctypes
import logging
import os
import runpy
import signal
import sys
import time
import traceback
from pathlib import Path

from shardwise.config import Config
from shardwise.errors import first_line
from shardwise.run.folder import RunFolder
from shardwise.run.launch_notes import LAUNCH_VARIABLE, LaunchNotes
from shardwise.run.lifecycle import Exit, Reason
from shardwise.run.lock import TOKEN_VARIABLE
from shardwise.run.log import MESSAGES_VARIABLE, log_to_stdout
from shardwise.run.state import UserScript
from shardwise.spec.tables import STRATEGIES

log = logging.getLogger("shardwise.script")

_PR_SET_PDEATHSIG = 1
_GLOO_SECONDS = 0.25
_ACCELERATES_NAMES = {"deepspeed": "DEEPSPEED", "mesh": "FSDP"}


def main(folder: RunFolder) -> int:
    """Returns the exit code, unless the script exits with one of its own."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # without its supervisor, nothing could stop it
    rank, notes, config, script = int(os.environ["RANK"]), LaunchNotes.of(folder.path), folder.config(), folder.script()
    assert script
    for name in (LAUNCH_VARIABLE, TOKEN_VARIABLE, MESSAGES_VARIABLE):  # the script may use Shardwise itself
        os.environ.pop(name, None)
    os.environ["SHARDWISE_RUN_DIR"] = str(folder.path)
    log_to_stdout(logging.INFO if rank == 0 else logging.ERROR)
    try:
        _run(script, config)
        problem = _wrong_engine(config)
    except Exception as error:
        traceback.print_exc()
        problem = _wrong_engine(config) or f"{type(error).__name__} on rank {rank}: {first_line(error)}"
    else:
        if config.strategy.name != "ddp" and not _has_accelerator():
            log.warning("The script made no Accelerator or Trainer, so strategy=%s did nothing.", config.strategy.name)
    if problem:
        notes.write_exits(f"failed-rank-{rank}", Exit(rank, Reason.ERROR, problem, is_explained=True))
    return 1 if problem else 0


def _run(script: UserScript, config: Config) -> None:
    if config.hardware.is_cpu and STRATEGIES[config.strategy.name].is_deepspeed:
        _connect_deepspeed_on_cpus()
    atexit.register(_let_gloo_finish)
    sys.argv = [script.path, *script.arguments]
    sys.path[:1] = [str(Path(script.path).resolve().parent), *(sys.path[:1] if sys.flags.safe_path else ())]
    try:
        runpy.run_path(script.path, run_name="__main__")
    except SystemExit as exit_:
        if exit_.code:
            raise


def _connect_deepspeed_on_cpus() -> None:
    """Unless it is told the backend, Accelerate takes each rank for the only one. No variable or config tells it."""
    from accelerate import PartialState

    from shardwise.engines.zero.internals import skip_inference_op

    skip_inference_op()
    PartialState(backend="gloo")


def _let_gloo_finish() -> None:
    """Its threads free a last collective's tensors under the GIL, and abort the rank if Python has ended by then."""
    if "torch.distributed" in sys.modules:
        time.sleep(_GLOO_SECONDS)


def _has_accelerator() -> bool:
    return "accelerate.state" in sys.modules and sys.modules["accelerate.state"].is_initialized()


def _wrong_engine(config: Config) -> str | None:
    """A script's own arguments can undo the launcher's config, and Accelerate does not say so."""
    if not _has_accelerator():
        return None
    from accelerate.state import AcceleratorState

    state, strategy = AcceleratorState(), STRATEGIES[config.strategy.name]
    if state.num_processes != config.world_size:
        return (
            f"Accelerate counted {state.num_processes} of the script's {config.world_size} processes. On CPUs, give "
            "TrainingArguments use_cpu=True, and give cpu=True to a PartialState that comes before the Accelerator."
        )
    is_right = state.distributed_type == _ACCELERATES_NAMES.get(strategy.engine, state.distributed_type)
    if is_right and strategy.is_deepspeed:
        is_right = bool(state.deepspeed_plugins) and state.deepspeed_plugin.zero_stage == strategy.stage
    if is_right:
        return None
    return (
        f"The script did not get strategy={strategy.name}, since it chooses for itself. "
        "Take out its `cpu=True`, or its own DeepSpeed or FSDP settings."
    )


if __name__ == "__main__":
    sys.exit(main(RunFolder(Path(sys.argv[1]))))
