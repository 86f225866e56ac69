"""A SLURM job's bookkeeping, which its script runs as `python -m shardwise.commands.job ACTION RUN`.

The actions are the public methods of `Attempt`.
`adopt PREVIEW` and `restart PREVIEW` carry a dry run's files over to its run.
"""

import logging
import os
import sys
from contextlib import suppress
from dataclasses import replace

from shardwise.commands.pipeline import Pipeline
from shardwise.commands.preview import adopt
from shardwise.commands.provenance import changed_code, changed_sources, new_submission
from shardwise.commands.queueing import record_job, slurm_name
from shardwise.commands.training_program import Training
from shardwise.commands.write import write_run
from shardwise.data.prepared import require_data
from shardwise.data.steps import Steps
from shardwise.data.store import TokenData
from shardwise.errors import RunError, UserError
from shardwise.launchers.ending import conclude, disk_shortage, launch_facts, says_preempted
from shardwise.launchers.scripts import write_launch_files
from shardwise.launchers.slurm.batch_scripts import NOTHING_TO_DO, REQUEUE
from shardwise.launchers.slurm.client import QueueFullError, SlurmError, patiently, slurm
from shardwise.launchers.slurm.jobs import job_fields
from shardwise.launchers.slurm.queue import job_log, starting_mark
from shardwise.launchers.slurm.sbatch import StillHeldError, held_job
from shardwise.run.folder import RunFolder
from shardwise.run.launch_notes import LaunchNotes
from shardwise.run.lifecycle import (
    FINISHED,
    REQUEUE_REASONS,
    Exit,
    Facts,
    JobFacts,
    Policy,
    Reason,
    Requeues,
    Verdict,
    counts_as_idle,
    judge,
    judge_restart,
)
from shardwise.run.lock import RunLock, slurm_attempt
from shardwise.run.log import log_to_stdout
from shardwise.run.record import Record, held_record
from shardwise.run.submission import Submission, read_submission
from shardwise.stored.describe import run_architecture

log = logging.getLogger("shardwise.job")


class Attempt:
    """One start of the job that this process is part of. Each action returns the exit code that the script expects."""

    def __init__(self, folder: RunFolder) -> None:
        job_id, restarts = slurm_attempt()
        if not job_id or not (submission := read_submission(folder)):
            raise UserError(f"Start this with sbatch, after `shardwise submit` has written {folder.path}.")
        self.folder, self.job_id, self.own_restarts = folder, job_id, int(restarts or 0)
        self.restarts, self.cluster = submission.restarts_of(job_id, self.own_restarts), submission.slurm_cluster
        starting_mark(folder.path, job_id).unlink(missing_ok=True)
        self.submission: Submission = submission
        self.is_script = bool(folder.script())  # a user's own, of whose steps nothing is known

    def begin(self) -> int:
        """Opens this attempt. It takes the lock, which shuts out any survivor of the attempt before."""
        folder, submission = self.folder, self.submission
        log.info("Beginning attempt %d of job %s on %s.", self.restarts + 1, self.job_id, os.getenv("SLURM_NODELIST"))
        with held_record(folder) as record:
            state = folder.state()
            if self._is_finished():
                log.info("This run is finished already.")
                record.ended(FINISHED)
                return NOTHING_TO_DO
            request = folder.stop_request()
            folder.stop_file.unlink(missing_ok=True)
            if verdict := judge_restart(request, Requeues(self.restarts, folder.config().cluster.max_requeues)):
                record.ended(verdict)
                return self._announce(verdict) or NOTHING_TO_DO
            if request is Reason.REQUEST and state.job_id == self.job_id:
                folder.request_stop()

            submission.job_name = os.environ.get("SLURM_JOB_NAME")
            submission.launches_before, submission.step_before = len(state.launches), folder.saved_step()
            submission.pieces_before = folder.reference_pieces()
            submission.idle_attempts = submission.idle_attempts if self.restarts else 0
            submission.write(folder)
            LaunchNotes.of(folder.path).open(len(state.launches), job_log(folder.path, self.job_id))
            record.starting(self.job_id)
            if changes := ", ".join(changed_code(submission)):
                log.warning("The code has changed since this job was submitted, and the new one runs: %s.", changes)
                self._add_supervisor(record)
        if sources := changed_sources(submission):
            effect = "It runs as it is now" if self.is_script else "It trains on the tokens made before"
            log.warning("%s changed after this job was submitted. %s.", sources[0], effect)
        return 0

    def end(self) -> int:
        folder, submission, state = self.folder, self.submission, self.folder.state()
        if state.state == "finished":
            return self._announce(FINISHED)
        if state.job_id != self.job_id:
            return 0
        facts = launch_facts(folder.path, job_log(folder.path, self.job_id), disk_shortage=disk_shortage(folder))
        own = state.launches[submission.launches_before :]
        if not facts.exits and own and own[-1].reason:  # the first release's workers say it in run.json alone
            facts = replace(facts, exits=[Exit(reason=Reason(own[-1].reason), error=state.error, is_explained=True)])
        has_lost_a_node = judge(facts).reason is Reason.ERROR and self._has_lost_a_node()
        if not (fields := self._ask_slurm()):
            log.info("SLURM has given this attempt up, so it leaves the run to the next.")
            return 0
        job = replace(self._job_facts(fields), has_lost_a_node=has_lost_a_node)

        lock = RunLock(folder.path)
        if (holder := lock.holder()) and holder.job_id == self.job_id:
            lock.break_lock()
        with held_record(folder) as record:
            facts = replace(facts, job=job, request=folder.stop_request())
            folder.stop_file.unlink(missing_ok=True)
            before = submission.step_before, submission.pieces_before
            has_advanced = self.is_script or (folder.saved_step(), folder.reference_pieces()) > before
            idle = 0 if has_advanced else submission.idle_attempts + 1
            requeues = Requeues(self.restarts, folder.config().cluster.max_requeues, idle)
            may_step_down = not self.is_script and judge(facts).reason is Reason.OUT_OF_MEMORY
            program = self._program(record) if may_step_down else None
            verdict = conclude(record, facts, Policy(steps_down=True, requeues=requeues), program)
            if verdict.state == "queued" and counts_as_idle(verdict.reason):
                submission.model_copy(update={"idle_attempts": idle}).write(folder)
        code = self._announce(verdict)
        return self._hand_over() if code == REQUEUE and fields.get("Requeue") == "0" else code

    def goes_on(self) -> int:
        """0 if SLURM is ending the job for a reason after which it starts again. Otherwise a save is worth more."""
        fields = self._ask_slurm()
        facts = Facts(request=self.folder.stop_request(), job=self._job_facts(fields) if fields else None)
        return 0 if judge(facts).reason in REQUEUE_REASONS else 1

    def requeue(self) -> int:
        def once() -> None:
            if self._ask_slurm():  # or an earlier try has got through
                slurm("scontrol", "requeue", self.job_id, cluster=self.cluster)

        try:
            patiently(once)
        except SlurmError as refusal:
            log.warning("SLURM did not requeue the job: %s", refusal)
            return self._hand_over()
        return 0

    def _hand_over(self) -> int:
        """To a new job, that starts when this one has ended."""
        folder, config = self.folder, self.folder.config()

        def submit() -> str:
            after = ("--begin=now", f"--dependency=afterany:{self.job_id}")
            with held_job(config, folder.launch / "job.sbatch", *after, despite_hold=True) as job_id:
                record_job(
                    folder, job_id, slurm_name(config, job_id), successor=job_id, restarts_before=self.restarts + 1
                )
            return job_id

        try:
            log.info("This job cannot be requeued, so job %s takes its place.", patiently(submit, QueueFullError))
        except StillHeldError as error:
            log.error(str(error))
        except SlurmError as error:
            what = "The job could neither be requeued nor submit another."
            return self.fail(UserError(f"{what} {error}\nSubmit it again to resume."))
        return 0

    def tokenise(self) -> int:
        if sources := changed_sources(self.submission):
            log.warning("%s changed after this job was submitted. It is tokenised as it is now.", sources[0])
        asked = self.submission.asked_config()
        self.submission.sources = new_submission(asked).sources
        with write_run(Pipeline().prepare(asked)):
            self.submission.write(self.folder)
        return 0

    def fail(self, error: Exception) -> int:
        """For a job whose ranks cannot start. A run that another command holds is left as it is."""
        verdict = judge(Facts([Exit(reason=Reason.ERROR, error=str(error), is_explained=True)]))
        with suppress(UserError), held_record(self.folder) as record:
            record.ended(verdict)
        return self._announce(verdict)

    def _announce(self, verdict: Verdict) -> int:
        if verdict.state == "failed":
            log.error(verdict.message)
            return 1
        if verdict.state == "queued":
            then = "start the script again" if self.is_script else f"resume from step {self.folder.saved_step()}"
            log.info("The job %s. It goes back into the queue, to %s.", REQUEUE_REASONS[verdict.reason], then)
            return REQUEUE
        if verdict.message:
            log.warning(verdict.message)
        log.info(self.folder.outcome())
        return 0

    def _add_supervisor(self, record: Record) -> None:
        """Rewrites launch files of the first release, unless they start a container, which may still hold that."""
        script = (self.folder.launch / "run.sh").read_text()
        if not (self.is_script or "launchers.supervisor" in script or self.folder.config().cluster.has_image):
            with suppress(UserError):  # the workers will say what is missing
                write_launch_files(self._program(record))

    def _program(self, record: Record) -> Training:
        config, asked = self.folder.config(), self.submission.asked_config()
        architecture, tokens = run_architecture(self.folder.skeleton, config.model), self._tokens()
        return Training(config, self.folder.path, asked=asked, architecture=architecture, tokens=tokens, record=record)

    def _tokens(self) -> TokenData:
        return require_data(self.folder, self.folder.state()).tokens

    def _is_finished(self) -> bool:
        if self.is_script:
            return self.folder.state().state == "finished"
        if not self.folder.model.is_dir():
            return False
        config = self.folder.config()
        return self.folder.is_finished(Steps.of(self._tokens().train, config.train).total, config.eval)

    def _has_lost_a_node(self) -> bool:
        """The workers notice minutes before SLURM does, and to them it looks like any crash."""
        nodes = os.environ.get("SLURM_JOB_NUM_NODES", "1")
        everywhere = (f"--jobid={os.environ['SLURM_JOB_ID']}", f"--nodes={nodes}", f"--ntasks={nodes}", "--overlap")
        with suppress(SlurmError):
            if nodes != "1":
                slurm("srun", *everywhere, "true")
            return False
        return True

    def _ask_slurm(self) -> dict[str, str]:
        """Empty if SLURM has given this attempt up."""
        fields = patiently(lambda: job_fields(self.job_id, self.cluster))
        return fields if int(fields.get("Restarts", -1)) == self.own_restarts else {}

    def _job_facts(self, fields: dict[str, str]) -> JobFacts:
        """A job that ends looks the same after a pre-emption as after `scancel` in its grace time, but for the log."""
        state, is_preempted = fields["JobState"], "PreemptTime" in fields
        path = job_log(self.folder.path, self.job_id)
        if is_preempted and state == "COMPLETING" and says_preempted(self.folder.path, path):
            state = "PREEMPTED"
        return JobFacts(self.job_id, state, fields.get("Reason"), is_preempted)


def main(action: str, path: str) -> int:
    log_to_stdout()
    try:
        if action in ("adopt", "restart"):
            adopt(RunFolder.existing(path, or_script=True), fresh=action == "restart")
            return 0
        attempt = Attempt(RunFolder.existing(path, or_script=True))
        if action in ("goes_on", "end", "requeue"):
            return getattr(attempt, action)()
        try:
            return {"begin": attempt.begin, "tokenise": attempt.tokenise}[action]()
        except UserError as error:
            return attempt.fail(error)
    except (UserError, RunError) as error:
        log.error(str(error))
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
