"""`--after RUN`: what can be known of a chain of runs before the earlier ones have finished."""

from pathlib import Path

from shardwise.commands.inputs import with_model_commit
from shardwise.commands.status import RunStatus, run_status
from shardwise.config import Config
from shardwise.config.stages import RESULTS, awaited_result, awaited_runs
from shardwise.errors import UserError, not_one_run
from shardwise.files import typed_path
from shardwise.run.folder import RunFolder


def run_to_wait_for(after: str | Path | None, own: RunFolder | None = None) -> RunStatus | None:
    """None if there is no need to wait. `own` is the run that would."""
    if after is None:
        return None
    folder = RunFolder(typed_path(after))
    if folder.is_sweep():
        raise not_one_run(after, "--after ")
    if not folder.exists():
        raise UserError(f"--after {after} is not a run folder: it has no run.json. Submit that run first.")
    chain = awaited_runs(folder.path)
    if own and own.path.resolve() in (real := [run.resolve() for run in chain]):
        cycle = " after ".join(map(str, [own.path, *chain[: real.index(own.path.resolve()) + 1]]))
        raise UserError(f"--after {after} makes a cycle, in which no run could start: {cycle}. Leave one --after out.")
    status = run_status(folder)
    is_in_a_sweep, has_no_job = RunFolder(folder.path.parent).is_sweep(), status.state == "created"
    if is_in_a_sweep and status.state != "finished" and (status.rung or has_no_job):
        raise UserError(f"--after {after} is a trial whose sweep decides when it goes on. Wait until it has finished.")
    if status.state not in ("queued", "running", "finished"):
        raise UserError(f"{why_it_will_not_finish(status)} Submit that run, and then repeat this command.")
    return None if status.state == "finished" else status


def why_it_will_not_finish(run: RunStatus) -> str:
    what = {"created": "has not been submitted", "stopped": "has stopped short of its end"}.get(run.state, "has failed")
    return f"{run.dir}, which this comes after, {what}." + (f" ({run.error})" if run.error else "")


def starts_from_awaited(config: Config, after: Path) -> bool:
    """Whether its start is a result that is still to be written, or to be replaced."""
    return any(awaited_result(name, after) for name in (config.model.name, config.model.adapter) if name)


def with_stand_in_model(config: Config) -> Config:
    """For checks only: in place of a start that is not written yet, a model with its shape and its tokenizer."""
    own = config.model
    if not (result := next(filter(_is_unwritten_result, (own.adapter, own.name)), None)):
        return config
    run = RunFolder(Path(result).parent)
    earlier = with_stand_in_model(with_model_commit(run.config(), run.state()))
    if Path(result).name == "best" and not earlier.data.holds_out:
        raise UserError(f"{run.path} holds no data out, so it will have no best/. Use model={run.path}.")
    continues_adapter = result == own.adapter
    if continues_adapter and config.method.adapters:
        _check_holds(config, earlier)
    model = earlier.model.model_dump() | {
        "adapter": earlier.model.adapter if continues_adapter else own.adapter,
        "new_tokens": [*earlier.model.new_tokens, *own.new_tokens],
        "config": earlier.model.config | own.config,
        "chat_template": own.chat_template or earlier.model.chat_template,
        "balancing_loss": own.balancing_loss,
        "trust_remote_code": own.trust_remote_code,
    }
    return config.model_copy(update={"model": own.model_validate(model)})


def _is_unwritten_result(name: str | None) -> bool:
    path = Path(name or "")
    return path.is_absolute() and path.name in RESULTS and not path.is_dir() and RunFolder(path.parent).exists()


def _check_holds(config: Config, earlier: Config) -> None:
    if config.method.rank < (rank := earlier.method.rank):
        raise UserError(
            f"method.rank={config.method.rank} cannot hold the adapter of {earlier.run.dir}, whose rank is {rank}. "
            "Leave method.rank out, or raise it."
        )
