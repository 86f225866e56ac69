"""`--after`, `list` and `logs`, as far as they need no SLURM. tests/launchers/test_chains.py has the rest."""

import json
import shutil
import threading
import time

import pytest

import shardwise
from shardwise.commands import logs as logs_module
from shardwise.commands.chain.waiting import Wait
from shardwise.commands.chat import Chat
from shardwise.commands.listing import list_runs
from shardwise.commands.logs import read_logs
from shardwise.commands.queueing import record_job
from shardwise.errors import UserError
from shardwise.launchers.slurm import queue, sbatch
from shardwise.launchers.slurm.jobs import Job
from shardwise.launchers.slurm.queue import release_ended_job
from shardwise.run.folder import RunFolder
from shardwise.run.record import held_record
from tests.processes import shardwise as command
from tests.tiny import save_model, save_rows, token_rows

SETTINGS = ["data.path=rows.jsonl", "data.max_length=64", "train.steps=2", "hardware=cpu"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, warm_launches):
    save_model(tmp_path / "base")
    save_rows(tmp_path / "rows.jsonl", token_rows(8))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def going(request):
    """Writes a run, and holds it as its command would while it trains."""

    def going(name, *settings, after=None):
        folder = RunFolder(
            shardwise.submit(None, [*SETTINGS, f"run.dir={name}", *settings], dry_run=True, after=after).dir
        )
        holding = held_record(folder)
        holding.__enter__().starting(None)
        request.addfinalizer(lambda: holding.__exit__(None, None, None))
        return folder

    return going


def behind(after, *settings):
    return shardwise.submit(None, [*SETTINGS, *settings], dry_run=True, after=after)


@pytest.mark.parametrize("method", [["method=full"], ["method=lora", "method.rank=4", "method.alpha=3"]])
def test_a_stage_is_the_same_run_before_and_after_its_start_exists(method):
    first = ["model=./base", "run.dir=first", *method]
    folder = RunFolder(shardwise.train(None, [*SETTINGS, *first], dry_run=True).dir)
    with held_record(folder) as record:
        record.starting(None)
        early = behind("first", "model=first")
    assert (early.after, early.total_steps, early.scripts[0].name) == (str(folder.path), 2, "after.sbatch")

    shardwise.train(None, [*SETTINGS, *first])
    late = behind("first", "model=first")
    assert (late.dir, late.learned, late.after) == (early.dir, early.learned, None)
    assert late.scripts[0].name == "job.sbatch"

    (late.dir / "model").mkdir()  # as if it had finished
    with held_record(folder) as record, pytest.raises(UserError, match="began from an earlier result"):
        record.queued("1")
        behind("first", "model=first")


def test_what_can_be_checked_is_refused_at_once(going, tmp_path):
    going("first", "model=./base", "method=lora", "method.rank=8")
    going("second", "model=first", after="first")
    shardwise.train(None, [*SETTINGS, "model=./base", "run.dir=idle"], dry_run=True)
    (tmp_path / "broken.jsonl").write_text("{")
    refusals = {
        "is not a run folder": ("base", "model=./base"),
        "has not been submitted": ("idle", "model=./base"),
        r"cycle.*first after .*second after .*first": ("second", "model=./base", "run.dir=first"),
        r"cycle.*first after .*first\.": ("first", "model=./base", "run.dir=first"),
        "a run that has not finished": ("first", "model=second"),
        "broken.jsonl": ("second", "model=second", "data.path=broken.jsonl"),
        "names no layer": ("second", "model=first", "method.targets=all,no_proj"),
        "cannot hold the adapter": ("second", "model=second", "method.rank=4"),
        "Name its run as model=": ("first", "model=./base", "model.adapter=first/model"),
        "will have no best/": ("first", "model=first/best"),
    }
    for message, arguments in refusals.items():
        with pytest.raises(UserError, match=message):
            behind(*arguments)
    for message, (overrides, options) in {
        "holds no data out": ([], {}),
        "--step 3 will never exist": (["data.eval_path=rows.jsonl"], {"step": 3}),
        "broken.jsonl": (["data.eval_path=broken.jsonl"], {}),
    }.items():
        with pytest.raises(UserError, match=message):
            shardwise.evaluate("second", overrides, after="second", **options)
    assert "not a sweep" in command("submit", "-m", "optim.lr=1,2", "--after", "first", expect=2)
    assert not (tmp_path / "runs").exists()


def test_list_shows_what_status_does(going, tmp_path, caplog):
    first = going("all/first", "model=./base")
    behind("all/first", "model=all/first", "run.dir=all/deep/second")
    (tmp_path / "all/deep/loop").symlink_to(tmp_path / "all")
    (shutil.copytree(first.path, tmp_path / "all/damaged") / "run.json").write_text("{")
    assert [run.dir.name for run in list_runs("all")] == ["first", "second"]
    assert "damaged/run.json is damaged" in caplog.text

    shutil.rmtree("all/damaged")
    listed = json.loads(command("list", "all", "--json"))
    assert listed == [json.loads(shardwise.status(each["dir"]).model_dump_json()) for each in listed]
    assert "all/deep/second  created" in command("list", "all")


@pytest.mark.parametrize("ask", [shardwise.status, lambda run: list_runs(run.parent)[0], release_ended_job])
def test_a_run_that_passes_to_another_job_while_slurm_is_asked_is_alive(monkeypatch, ask):
    folder = RunFolder(behind(None, "model=./base").dir)
    record_job(folder, "1", "name")
    jobs = {id: Job(id=id, name="name", state=state) for id, state in (("1", "COMPLETED"), ("2", "PENDING"))}

    def slow_answer(ids, cluster):
        record_job(folder, "2", "name")
        return {id: jobs[id] for id in ids}

    monkeypatch.setattr(queue, "read_jobs", slow_answer)
    monkeypatch.setattr(queue, "read_job", lambda id, cluster: slow_answer([id], cluster)[id])
    assert ask(folder).id == "2" if ask is release_ended_job else ask(folder.path).state == "queued"


def test_a_waiting_job_keeps_its_run_and_a_request_to_stop_until_it_hands_over(monkeypatch):
    folder = RunFolder(behind(None, "model=./base").dir)
    record_job(folder, "1", "name")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "name")
    monkeypatch.setattr(queue, "read_job", lambda id, cluster: Job(id=id, name="name", state="RUNNING"))
    folder.request_stop()
    assert behind(None, "model=./base").job.id == "1"
    assert folder.stop_request()


@pytest.mark.parametrize("own_hold", [[], ["cluster.sbatch=--hold"]])
def test_status_tells_of_a_job_that_a_dead_submission_left_on_hold(monkeypatch, caplog, own_hold):
    folder = RunFolder(behind(None, "model=./base", *own_hold).dir)
    held = Job(id="1", name="name", state="PENDING", reason="JobHeldUser")
    monkeypatch.setattr(queue, "read_job", lambda id, cluster: held)
    monkeypatch.setattr(sbatch, "held_jobs", lambda script, cluster: set())
    monkeypatch.setattr(sbatch, "slurm", lambda *words, **options: "1")
    monkeypatch.setattr(sbatch, "cancel", lambda *ids, cluster: None)  # a killed command takes nothing back
    with pytest.raises(KeyboardInterrupt), sbatch.held_job(folder.config(), folder.launch / "job.sbatch") as job_id:
        record_job(folder, job_id, "name")
        shardwise.status(folder.path)
        assert "left on hold" not in caplog.text  # it is still under way
        raise KeyboardInterrupt
    assert shardwise.status(folder.path).state == "queued"
    assert ("Job 1 was left on hold" in caplog.text) == (not own_hold)


def test_a_waiting_run_keeps_its_config_once(going):
    going("first", "model=./base")
    folder = behind("first", "model=first", "optim.lr=0.25").dir
    assert "config" not in json.loads((folder / "launch/after.json").read_bytes())
    assert Wait.read(folder).asked.optim.lr == 0.25


def test_a_command_for_one_run_says_so_of_a_sweep(tmp_path):
    (tmp_path / "sweep.json").write_text("{}")
    chained = [lambda run: behind(run, "model=./base"), lambda run: behind(None, f"model={run}")]
    for ask in (shardwise.export, shardwise.evaluate, Chat, lambda run: next(read_logs(run)), *chained):
        with pytest.raises(UserError, match=r"is a sweep\. Name one of its trials"):
            ask(tmp_path)


def test_logs_are_followed_into_a_later_job(monkeypatch):
    monkeypatch.setattr(logs_module, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(logs_module, "_QUEUE_SECONDS", 0.01)
    folder, started = RunFolder(behind(None, "model=./base").dir), threading.Event()
    (folder.logs / "slurm-9.log").write_bytes(b"one\n\xff")

    def jobs():
        with held_record(folder) as record:
            record.starting(None)
            started.set()
            for name, text in (("slurm-9.log", "two\n"), ("slurm-10.log", "three")):
                time.sleep(0.1)
                with (folder.logs / name).open("a") as file:
                    file.write(text)

    (thread := threading.Thread(target=jobs)).start()
    started.wait()
    assert b"".join(piece for _, piece in read_logs(folder.path, follow=True)) == b"one\n\xfftwo\nthree"
    thread.join()
