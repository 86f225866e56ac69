"""How a launch ended, and what happens next. `judge` decides that for local runs, sweeps and SLURM jobs alike."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal

from shardwise.errors import PEER_DIED_EXIT_CODE, out_of_memory_message

MOST_IDLE_ATTEMPTS = 3


class Reason(StrEnum):
    FINISHED = "finished"
    STOP_AFTER = "stop_after"
    REQUEST = "request"  # `shardwise stop`
    SIGNAL = "signal"
    ORPHANED = "orphaned"  # the command or the launcher was killed
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    HANG = "hang"
    OUT_OF_MEMORY = "out_of_memory"
    LOST_NODE = "lost_node"
    LOST = "lost"  # nothing was left to say why
    ERROR = "error"


# A job may go back into the queue after these. Each completes "The job ...".
REQUEUE_REASONS = {
    Reason.TIME_LIMIT: "reached its time limit",
    Reason.PREEMPTED: "was pre-empted",
    Reason.HANG: "hung",
    Reason.LOST_NODE: "lost a node",
    Reason.OUT_OF_MEMORY: "ran out of memory",
}
_FAILURES = (Reason.HANG, Reason.OUT_OF_MEMORY, Reason.LOST_NODE, Reason.ERROR)
_SHARE_IT = "Put run.dir on a file system that all nodes share, and that a container mounts at the same path."
_DIED = "The job died without saying why: it was killed, or its machine went down."


@dataclass(frozen=True)
class Exit:
    """What a rank says as it ends; or, with `status`, what its node's supervisor saw of it."""

    rank: int | None = None  # None for a node's own failure
    reason: Reason | None = None
    error: str | None = None
    is_explained: bool = False  # the error is one of ours, and names its fix
    status: int | None = None  # the process's; a signal's number is negative


@dataclass(frozen=True)
class Output:
    """What other programs have left in the log: libraries that abort a rank, Python, the shell and SLURM."""

    out_of_memory: str | None = None
    oom_kill: str | None = None
    raised: str | None = None
    last_words: str | None = None
    unshared: str | None = None  # that a node does not see the run folder

    @property
    def cause(self) -> str | None:
        return self.oom_kill or self.raised or self.last_words


@dataclass(frozen=True)
class JobFacts:
    id: str
    state: str  # SLURM's word
    reason: str | None = None
    is_preempted: bool = False
    has_lost_a_node: bool = False
    is_over: bool = False  # otherwise its own script is asking


@dataclass(frozen=True)
class Facts:
    exits: Sequence[Exit] = ()  # the earliest first
    output: Output = field(default_factory=Output)
    request: Reason | None = None  # to stop, that no rank has taken
    was_killed_on_purpose: bool = False  # by the command, after a second Ctrl-C
    launcher_status: int | None = None
    disk_shortage: str | None = None
    job: JobFacts | None = None
    is_script: bool = False  # a user's own


@dataclass(frozen=True)
class Requeues:
    restarts: int
    most: int
    idle_attempts: int = 0  # in a row, this one included, that saved no new step


@dataclass(frozen=True)
class Policy:
    """What may follow a launch. By default, nothing."""

    steps_down: bool = False  # to a leaner layout, when memory runs out
    requeues: Requeues | None = None


@dataclass(frozen=True)
class Verdict:
    state: Literal["finished", "stopped", "failed", "queued"]  # `queued` means that the run starts again
    reason: Reason
    message: str | None = None


FINISHED, NO_RETRY = Verdict("finished", Reason.FINISHED), Policy()


def judge(facts: Facts, policy: Policy = NO_RETRY) -> Verdict:
    """Takes the ranks' own account, lets SLURM correct it, and then asks whether the policy allows another start."""
    reason, error = _account_of_a_script(facts) if facts.is_script else _account_of_the_ranks(facts)
    if reason is Reason.FINISHED:
        return FINISHED
    if facts.output.unshared:  # the other nodes' ranks are ended for it, or fail of it
        return Verdict("failed", Reason.ERROR, f"{facts.output.unshared} {_SHARE_IT}")
    if facts.job:
        reason = _as_slurm_sees_it(reason, facts.job, facts.request)
    if facts.job and reason is Reason.SIGNAL and facts.job.reason == "NodeDown":
        reason, error = Reason.LOST_NODE, "A node went down."  # SLURM ends a job that it may not requeue
    requeues = policy.requeues if reason in REQUEUE_REASONS else None
    if requeues and (refusal := _refusal_to_requeue(reason, error, requeues)):
        return refusal
    starts_again = policy.steps_down if reason is Reason.OUT_OF_MEMORY else requeues is not None
    if starts_again:
        return Verdict("queued", reason, error)
    return Verdict("failed", reason, error or _DIED) if reason in _FAILURES else Verdict("stopped", reason)


def judge_restart(request: Reason | None, requeues: Requeues) -> Verdict | None:
    """When SLURM starts a job, perhaps again by itself: why it must not go on, if it must not."""
    if requeues.restarts and request is Reason.REQUEST:
        return Verdict("stopped", request)
    if requeues.restarts > requeues.most:
        return Verdict("failed", Reason.LOST, _out_of_requeues("was restarted by SLURM", requeues))
    return None


def first_killed(exits: Sequence[Exit]) -> tuple[int | None, signal.Signals] | None:
    """The first rank to end, if a signal ended it."""
    first = next(iter(_ended_by_themselves(exits)), Exit())
    return (first.rank, signal.Signals(-first.status)) if first.status and first.status < 0 else None


def _ended_by_themselves(exits: Sequence[Exit]) -> list[Exit]:
    """The ranks that ended badly, less those that left only because a peer had died."""
    return [each for each in exits if each.status and each.status != PEER_DIED_EXIT_CODE]


def _account_of_the_ranks(facts: Facts) -> tuple[Reason, str | None]:
    said = [each for each in facts.exits if each.reason]
    # A clean end stands, whatever follows it. Then come the failures that make other ranks fail.
    for reasons in (set(Reason) - set(_FAILURES), {Reason.HANG}, {Reason.OUT_OF_MEMORY}):
        for each in said:
            if each.reason and each.reason in reasons:
                return each.reason, each.error

    ended = _ended_by_themselves(facts.exits)
    victim, killer = first_killed(facts.exits) or (None, None)
    if not said and (facts.was_killed_on_purpose or killer in (signal.SIGTERM, signal.SIGINT)):
        return Reason.SIGNAL, None
    if error := _memory_failure(facts.output, ended, is_accounted_for=bool(said or killer)):
        return Reason.OUT_OF_MEMORY, error
    if said and said[0].is_explained:
        return Reason.ERROR, said[0].error
    if said:
        error = said[0].error
    elif killer:
        hint = " The system does that when host memory runs out." if killer == signal.SIGKILL else ""
        error = f"Rank {victim} was killed by {killer.name}.{hint}"
    else:
        error = facts.output.raised or _last_resort(facts, ended)
    return Reason.ERROR, "\n".join(filter(None, [error, facts.disk_shortage]))  # the log may have had no room for it


def _account_of_a_script(facts: Facts) -> tuple[Reason, str | None]:
    """Its ranks do not stop together, so the first thing that happened is the cause and the rest are effects."""
    first = next((each for each in facts.exits if each.reason or each.status), Exit())
    if first.reason and first.reason not in _FAILURES:
        return first.reason, None
    _, killer = first_killed(facts.exits) or (None, signal.SIGTERM)
    kept = (None, *_FAILURES) if killer == signal.SIGTERM else (None,)  # the others raise before a death is noted
    exits = [each for each in facts.exits if each.reason in kept]
    # What it prints is no evidence, and our advice on memory is not for it.
    output = Output(oom_kill=facts.output.oom_kill) if exits else replace(facts.output, out_of_memory=None)
    return _account_of_the_ranks(replace(facts, exits=exits, output=output))


def _memory_failure(output: Output, ended: list[Exit], is_accounted_for: bool) -> str | None:
    """A rank that a library aborts says nothing itself, and the errors that the others report are only its effects."""
    aborted = [each.rank for each in ended if each.status == -signal.SIGABRT]
    if output.oom_kill or not output.out_of_memory or (is_accounted_for and not aborted):
        return output.oom_kill
    return out_of_memory_message(f"Rank {aborted[0]}" if aborted else "A rank", output.out_of_memory)


def _last_resort(facts: Facts, ended: list[Exit]) -> str:
    words, job = facts.output.last_words, facts.job
    if ended:
        return f"Rank {ended[0].rank} ended with status {ended[0].status}."
    if facts.launcher_status is not None:
        return f"The launcher ended with status {facts.launcher_status}. {words or ''}".strip()
    return words or (f"SLURM ended job {job.id} as {job.state}." if job and job.is_over else _DIED)


def _as_slurm_sees_it(reason: Reason, job: JobFacts, request: Reason | None) -> Reason:
    """Exit codes cannot tell: the launcher ends with 143 after a pre-emption and after `scancel` alike."""
    if reason is Reason.STOP_AFTER:
        return reason
    if Reason.REQUEST in (reason, request):
        return Reason.REQUEST
    if job.is_over:
        return Reason.SIGNAL if job.state == "CANCELLED" else reason
    if job.state == "PREEMPTED" or (job.state == "RUNNING" and job.is_preempted):
        return Reason.PREEMPTED
    if job.state != "RUNNING":
        return Reason.TIME_LIMIT if job.state == "TIMEOUT" or job.reason == "TimeLimit" else Reason.SIGNAL
    return Reason.LOST_NODE if reason is Reason.ERROR and job.has_lost_a_node else reason


def _refusal_to_requeue(reason: Reason, error: str | None, requeues: Requeues) -> Verdict | None:
    if requeues.restarts >= requeues.most:
        message = _out_of_requeues(REQUEUE_REASONS[reason], requeues)
        is_failure = reason in _FAILURES
        return Verdict("failed", reason, f"{error} {message}") if is_failure else Verdict("stopped", reason, message)
    if counts_as_idle(reason) and requeues.idle_attempts >= MOST_IDLE_ATTEMPTS:
        fix = "Raise cluster.time." if reason is Reason.TIME_LIMIT else error
        message = f"The job {REQUEUE_REASONS[reason]}, and {MOST_IDLE_ATTEMPTS} attempts saved no step. {fix}"
        return Verdict("failed", reason, message)
    return None


def counts_as_idle(reason: Reason) -> bool:
    """Whether an attempt that ends so, without a new checkpoint, is a sign that the next would too."""
    return reason not in (Reason.PREEMPTED, Reason.OUT_OF_MEMORY)


def _out_of_requeues(what: str, requeues: Requeues) -> str:
    bound = f"restarts: {requeues.restarts}, cluster.max_requeues={requeues.most}"
    return f"The job {what}, and may not start again ({bound}). Submit it again to resume."
