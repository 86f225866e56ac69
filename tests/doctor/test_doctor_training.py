"""`doctor --train`."""

import json
import math
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from shardwise.config import compose
from shardwise.data.packing import computed_tokens, pack
from shardwise.data.store import TokenData
from shardwise.doctor.training import breakdown, equipment, sample, table
from shardwise.doctor.training.cases import cases, choices, obstacle
from shardwise.doctor.training.driver import drive
from shardwise.doctor.training.launch import check_config, write_folder
from shardwise.doctor.training.outcomes import Activity, Outcome
from shardwise.planner.limits import compiles
from shardwise.run.lifecycle import Exit, Reason
from shardwise.spec.layout import AXES
from shardwise.spec.tables import OFFLOAD_STRATEGIES
from shardwise.stored.describe import architecture_from
from tests.launchers.sandbox import sandbox
from tests.processes import SHARDWISE, WITH_FAULTS, command_line, run, shardwise, started, wait_until

__all__ = ["sandbox"]

CLOSE = {"loss": 1e-7, "norm": 1e-6, "weights": 1e-5, "moments": 1e-5}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)


def check(*settings):
    return check_config(compose(None, ["hardware=cpu", *settings]), is_local=True)


def by_name(config):
    return {case.name: case for case in cases(config)}


def with_faults(faults):
    listed = " ".join(f"{case.replace(' ', '-')}:{what}" for case, what in faults.items())
    return ["doctor", "--train", "hardware=cpu", WITH_FAULTS, f"cluster.env.CASE_FAULTS={listed}"]


def by_topic(output):
    findings = json.loads(output[output.index("[\n") :])
    assert {tuple(finding) for finding in findings} == {("status", "topic", "detail", "fix")}
    return {finding["topic"]: finding for finding in findings}


def processes_of(folder):
    """Each one's status, by its id."""
    everything = (process.info for process in psutil.process_iter(["pid", "cmdline", "status"]))
    return {each["pid"]: each["status"] for each in everything if f"{folder}/runs/doctor-" in str(each["cmdline"])}


def test_eight_gpus_try_every_choice_of_the_schema():
    config = check("hardware=h100_80gb", "cluster.devices=8", "offload.path=.")
    everything = cases(config)
    assert not [case.name for case in everything if obstacle(case, config)]
    assert len({case.slug for case in everything}) == len(everything)
    settings = [case.config.settings() for case in everything]
    for key in ("strategy.name", "method.name", "parallel.schedule", "compute.precision"):
        assert {each[key] for each in settings} == set(choices(key))
    assert {each["compute.gradient_checkpointing"] for each in settings} == {"none", "selective", "full"}
    offloads = {(each["offload.name"], each["strategy.name"]) for each in settings if each["offload.name"] != "none"}
    assert offloads == {(offload, name) for offload, names in OFFLOAD_STRATEGIES.items() for name in names}
    assert any(all(each[f"parallel.{axis}"] == 2 for axis in AXES) for each in settings)
    assert {each["compute.precision"] for each in settings if each["compute.compile"] is True} == {"bf16"}
    shape = architecture_from(sample.architectures(8)["tiny"], "tiny")
    assert all(compiles(case.config, case.strategy, shape) == case.config.compute.compile for case in everything)
    is_zero3 = [each["strategy.name"] == "zero3" for each in settings]
    assert is_zero3 == sorted(is_zero3)


@pytest.mark.parametrize("settings", ["hardware=v100_16gb", "hardware=h100_80gb compute.precision=fp16"])
def test_fp16_takes_the_place_of_bf16_where_runs_would_use_it(settings):
    everything = cases(check(*settings.split()))
    assert len({case.slug for case in everything}) == len(everything)
    assert {case.config.compute.precision for case in everything} == {"fp32", "fp16", "pure_bf16"}


@pytest.mark.parametrize(
    ("setting", "name", "reason"),
    [
        ("cluster.devices=1", "fsdp_full_shard parallel.tensor=2", "needs 2 devices"),
        ("cluster.devices=6", "fsdp_full_shard parallel.tensor=2 parallel.context=2", "needs a multiple of 4 devices"),
        ("cluster.devices=3", "fsdp_full_shard parallel.tensor=3", "cannot be split"),
        ("cluster.devices=3", "fsdp_full_shard parallel.pipeline=3", None),
        ("strategy=zero3", "zero3 offload=nvme", "offload.path"),
        ("strategy=zero2", "zero2 compute.compile=true", "compute.compile=true"),
        ("compute.compile=true", "zero2 compute.compile=true", None),
    ],
)
def test_a_case_that_cannot_run_says_why(setting, name, reason):
    config = check(setting)
    found = obstacle(by_name(config)[name], config)
    assert reason in found if reason else found is None


def test_a_node_says_what_software_it_lacks(monkeypatch, tmp_path):
    import torch

    config, cpu = check("offload.path=."), torch.device("cpu")
    write_folder(config)
    monkeypatch.setattr(equipment, "find_spec", lambda name: name == "deepspeed")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    lacks = {name: equipment.lack(case.config, cpu) for name, case in by_name(config).items()}
    assert lacks["ddp"] is lacks["zero3"] is lacks["fsdp_full_shard compute.precision=pure_bf16"] is None
    assert "bitsandbytes" in lacks["ddp method=qlora"]
    assert "compiler" in lacks["zero2 compute.compile=true"] and "compiler" in lacks["zero3 offload=nvme"]
    monkeypatch.setattr(equipment, "find_spec", lambda name: None)
    assert "DeepSpeed" in equipment.lack(by_name(config)["zero1"].config, cpu)


@pytest.mark.parametrize("devices", [1, 2, 8])
def test_a_step_shares_prefixes_and_has_several_micro_batches(devices):
    config = check(f"cluster.devices={devices}", "strategy=ddp")
    store = TokenData.open(write_folder(config).tokens).train
    sequences = store.sequences(range(config.train.batch_size))
    packed = pack(sequences, devices, config.compute.micro_tokens, share=True)
    assert len(packed[0]) > 1
    computed = sum(computed_tokens(group, True) for groups in packed for group in groups)
    assert computed < sum(len(sequence.tokens) for sequence in sequences)
    assert len(store) == (sample.STEPS - 1) * config.train.batch_size + 1


@pytest.mark.parametrize("measure", CLOSE)
@pytest.mark.parametrize("value", [0.5, math.nan, math.inf])
def test_any_one_difference_fails_a_case(measure, value):
    stored = Outcome(differences=CLOSE | {measure: value}).model_dump_json()
    for case in cases(check("strategy=zero2")):
        row = table.of_case(case, Outcome.model_validate_json(stored), Path("logs"))
        assert row.status == "failed" and f"the limits are {measure} " in row.fix


def test_a_fast_path_that_is_left_out_on_a_gpu_is_a_warning():
    found = by_name(check("hardware=h100_80gb", "strategy=ddp"))
    case, compiled = (
        found["ddp compute.precision=bf16 compute.gradient_checkpointing=full"],
        found["ddp compute.precision=bf16 compute.compile=true method=lora"],
    )
    fused = ["fused_head_gradient", "fused_loss", "fused_norm", "fused_optimizer"]

    def judged(*paths, on_gpu=True, compiles=False):
        return table.of_fast_paths([(case, Outcome(differences=CLOSE, fast_paths=paths))], on_gpu, compiles)

    assert "never used: compile;" in judged(*fused, "flash_attention", compiles=True).detail
    assert judged(*fused, "flash_attention_3").status == judged(on_gpu=False).status == "ok"
    assert judged(*fused)[:2] == ("warning", "fast paths") and "never used: flash_attention;" in judged(*fused).detail
    assert table.of_case(compiled, Outcome(differences=CLOSE, fast_paths=fused), Path()).status == "warning"
    assert table.of_case(compiled, Outcome(differences=CLOSE, fast_paths=["compile"]), Path()).status == "ok"
    assert "It differs." in table.of_case(case, Outcome(differences=CLOSE, warnings=["It differs."]), Path()).fix


def test_the_rank_that_failed_first_is_blamed():
    logs, exits = ["", "", ""], [Exit(rank, Reason.ERROR, f"Rank {rank} raised KeyError: 3") for rank in (1, 0)]
    assert breakdown.crash(logs, exits) == "rank 1 raised KeyError: 3"
    assert breakdown.crash([*logs, "Fatal Python error: Aborted"], exits) == "rank 1 raised KeyError: 3"
    assert breakdown.crash([*logs, "Fatal Python error: Bus error"], exits) == "rank 3 died: Bus error"
    assert breakdown.crash(logs, [*exits, Exit(2, status=-signal.SIGKILL)]).startswith("rank 2 was killed by SIGKILL")
    waiting = 'Timeout (0:01:30)!\nThread 1 (most recent call first):\n  File "/a/b/c.py", line 4 in wait\n'
    assert breakdown.hang([waiting, "", waiting]).split("; ") == [
        "rank 1 gave no stack, so suspended, frozen or cut off",
        "ranks 0, 2 in wait (b/c.py:4)",
    ]


@pytest.mark.slow
def test_an_engine_that_breaks_in_every_case_is_given_up():
    folder = write_folder(check("strategy=zero3"))
    progress = Activity(case="any", activity="step 1", seconds=60).model_dump_json()
    folder.start_script.parent.mkdir()
    folder.start_script.write_text(f"echo '{progress}' >{folder.file(Activity)}; echo 'OSError: no device'; exit 1")
    drive(folder)
    outcomes = [folder.read(Outcome, case) for case in cases(folder.config())]
    assert [outcome.broke for outcome in outcomes if outcome.broke] == ["crashed in preparing: OSError: no device"] * 3
    assert "3 cases of its engine in a row" in outcomes[-1].not_run


@pytest.mark.slow
def test_ranks_that_cannot_start_are_one_failure():
    from shardwise.doctor.training.follow import check_training

    config = compose(None, ["hardware=cpu", "strategy=zero0", "cluster.setup=no-such-command"])
    row, ranks, summary = check_training(config, is_local=True)
    assert row[:3] == ("absent", "zero0", "not run: the ranks did not start")
    assert ranks.status == "failed" and "no-such-command" in ranks.detail and "GLOO_SOCKET_IFNAME" in ranks.fix
    assert summary.status != "ok"


@pytest.mark.slow
def test_every_case_holds_but_those_with_a_fault(tmp_path):
    hung, crashed, unreduced = (
        "fsdp_no_shard",
        "zero3 saved and resumed",
        "ddp compute.precision=bf16 compute.gradient_checkpointing=full",
    )
    scaled = {"fsdp_shard_grad_op": "times1.001", "zero2 compute.precision=bf16 method=lora": "times1.05"}
    faults = {hung: "hang", crashed: "segfault", unreduced: "unreduced", **scaled}
    found = by_topic(shardwise(*with_faults(faults), "monitor.hang_minutes=0.5", "--json", expect=1, timeout=1200))

    config = check()
    expected = {case.name: "absent" if obstacle(case, config) else "ok" for case in cases(config)}
    assert {name: found[name]["status"] for name in expected} == expected | dict.fromkeys(faults, "failed"), found
    assert found[hung]["detail"].startswith("hung for 30 s in step 1: rank 0 in ")
    assert "rank 1 in _wait_for_ever (faults/sitecustomize.py:" in found[hung]["detail"]
    assert found[crashed]["detail"] == "crashed in step 1: rank 1 died: Segmentation fault"
    logs = Path(found[crashed]["fix"].removeprefix("The logs are in "))
    assert "in _faulty_step" in (logs / "rank-1.log").read_text() and (logs / "launcher.log").exists()
    assert all("the limits are norm " in found[name]["fix"] for name in scaled)
    assert "moments" in found[unreduced]["fix"]
    assert found["devices"]["detail"].startswith("2 x CPU") and "torch 2." in found["versions"]["detail"]
    assert found["training"]["status"] == "failed" and "5 failed" in found["training"]["detail"]
    assert len(list(tmp_path.glob("runs/doctor-*/logs/launch-*.log"))) == 2
    assert not processes_of(tmp_path)


@pytest.mark.slow
def test_ctrl_c_prints_what_is_known_and_ends_even_a_frozen_rank(tmp_path):
    frozen = "ddp method=lora compute.gradient_checkpointing=selective"
    with started([SHARDWISE, *with_faults({frozen: "freeze"}), "strategy=ddp"]) as command:
        wait_until(lambda: psutil.STATUS_STOPPED in processes_of(tmp_path).values(), 600, pause=1)
        command.send_signal(signal.SIGINT)
        output = command.communicate(timeout=120)[0]
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert command.returncode == 130 and "Traceback" not in output
    assert any(line.startswith("ok ddp loss ") for line in lines), output
    assert any(line.startswith(f"absent {frozen} not run: interrupted in ") for line in lines), output
    assert any(line.startswith("warning training 1 ") for line in lines), output
    assert not processes_of(tmp_path)


@pytest.mark.system
def test_one_job_goes_on_after_a_rank_of_its_second_node_is_killed(sandbox, tmp_path):
    faults = {"zero2": "kill", "zero2 compute.precision=bf16 method=lora": "raise"}
    command = command_line(*with_faults(faults), "cluster=slurm", "cluster.nodes=2", "strategy=zero2", "--json")
    result = run(command, timeout=900, stderr=subprocess.PIPE)
    found = by_topic(result.stdout)
    assert result.returncode == 1 and "on node1, node2" in found["devices"]["detail"]
    assert [found[name]["detail"] for name in faults] == [
        "crashed in step 1: rank 1 was killed by SIGKILL, as when host memory runs out",
        "crashed in step 1: rank 1 raised ArithmeticError: an injected fault",
    ]
    assert found["zero2 offload=cpu_optimizer"]["status"] == "ok"
    assert sandbox.run("squeue", "--noheader", "--states=all", "--format=%T") == "COMPLETED"
    assert not processes_of(tmp_path)
