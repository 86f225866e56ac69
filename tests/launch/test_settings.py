"""What needs no launch: refusals, and the files that a dry run writes."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from shardwise.cli import app
from shardwise.commands.status import status
from shardwise.errors import UserError
from shardwise.run.folder import RunFolder
from shardwise.run.lifecycle import Exit, Facts, JobFacts, Output, Reason, judge
from tests.launch.helpers import WAITS
from tests.processes import shardwise
from tests.tiny import editing_state

SHELLCHECK = shutil.which("shellcheck")
GPUS = ("hardware=a100_80gb", "cluster.devices=4")

pytestmark = pytest.mark.usefixtures("no_slurm")


def command(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def dry_run(*words):
    command("launch", WAITS, *words, "run.dir=run", "--dry-run")
    return Path("run/launch").absolute()


def test_a_missing_script_exits_2():
    assert "nowhere.py does not exist" in shardwise("launch", "nowhere.py", expect=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=llama3_8b optim.lr=1", "model, optim.lr cannot apply"),
        ("+parallel.tensor=2", "parallel.tensor cannot apply"),
        ("checkpoint.keep=1 monitor.hang_minutes=1", "checkpoint.keep, monitor.hang_minutes cannot apply"),
        ("strategy=zero2 strategy.deepspeed.gradient_clipping=0.5", "ACCELERATE_GRADIENT_CLIPPING"),
        ("-m optim.lr=1,2", "optim.lr cannot apply"),
        ("-m lr_sweep", "optim.lr cannot apply"),
        ("-m strategy=ddp,zero2 sweep.halving=2", "sweep.halving cannot apply"),
        ("sweep.parallel=2", "Add -m"),
        ("stratgy=zero2", "Did you mean strategy"),
        ("--lr 3", "no option --lr. The script's own arguments go after"),
        ("strategy=ddp offload=cpu", "cannot do offload=cpu"),
        ("compute.precision=pure_bf16", "up to a script"),
        ("strategy=fsdp_full_shard hardware=cpu", "needs GPUs .* Use strategy=zero3"),
        ("strategy=fsdp_no_shard hardware=l4 --dry-run", "Use strategy=ddp"),
        ("strategy.fsdp.reshard_after_backward=false hardware=l4 --dry-run", "no way to give a script"),
        ("strategy=zero3 offload=nvme offload.path=nowhere hardware=cpu", "not a folder"),
        ("cluster.nodes=2", "--submit"),
        ("run.dir=code/waits.py", "is a file"),
    ],
)
def test_what_cannot_apply_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        command("launch", WAITS, *words.split())
    assert not Path("runs").exists()


def test_a_recipes_other_settings_are_named_once_and_left_out(caplog):
    launch = dry_run("llama70b_tensor", "strategy=zero3")  # which would refuse its parallel.tensor
    (warning,) = [record.message for record in caplog.records if "do not apply" in record.message]
    assert all(key in warning for key in ("model", "parallel.tensor", "train.batch_size"))
    assert "model" not in yaml.safe_load((launch.parent / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("settings", "strategy"),
    [
        ("", "ddp"),
        ("offload=cpu_optimizer", "zero2"),
        ("offload=cpu", "zero3"),
        ("strategy.deepspeed.stage3_max_reuse_distance=0", "zero3"),
        ("parallel.shard_group=2", "fsdp_hybrid_shard"),
    ],
)
def test_auto_is_the_simplest_strategy_that_heeds_the_rest(settings, strategy):
    assert RunFolder(dry_run(*GPUS, *settings.split()).parent).config().strategy.name == strategy


def test_the_deepspeed_json_leaves_the_batch_open_and_has_the_options():
    options = ["strategy.deepspeed.offload_param.buffer_size=300000000", "offload.aio.queue_depth=4"]
    launch = dry_run(*GPUS, "offload=nvme", "offload.path=/swap", "compute.precision=bf16", *options)
    settings = json.loads((launch / "deepspeed.json").read_text())
    assert {settings[key] for key in ("train_batch_size", "gradient_accumulation_steps", "gradient_clipping")} == {
        "auto"
    }
    assert (settings["bf16"], settings["aio"]) == ({"enabled": True}, {"queue_depth": 4})
    assert (
        settings["zero_optimization"]["offload_param"].items() >= {"device": "nvme", "buffer_size": 3 * 10**8}.items()
    )
    assert "--mixed_precision bf16" in (launch / "run.sh").read_text()


@pytest.mark.parametrize(
    ("settings", "reshards", "offloads", "mesh"),
    [
        ("strategy=fsdp_full_shard offload=cpu", True, True, None),
        ("strategy=fsdp_shard_grad_op", False, False, None),
        ("strategy=fsdp_hybrid_shard cluster.nodes=2 strategy.fsdp.reshard_after_forward=false", False, False, (2, 4)),
    ],
)
def test_accelerate_reads_the_fsdp_config_as_meant(monkeypatch, settings, reshards, offloads, mesh):
    """Its launcher runs up to the point where it would start the ranks, and the plugin reads what they would get."""
    from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.fsdp import CPUOffloadPolicy
    from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

    found = {}

    def instead_of_the_ranks(arguments):
        found.update(plugin=FullyShardedDataParallelPlugin(), env=dict(os.environ), each=arguments.nproc_per_node)
        found.update(mesh=ParallelismConfig())

    monkeypatch.setattr("torch.distributed.run.run", instead_of_the_ranks)
    file = dry_run(*GPUS, *settings.split()) / "accelerate.yaml"
    launch_command(launch_command_parser().parse_args(["--config_file", str(file), "--main_process_port=0", WAITS]))
    plugin = found["plugin"]
    assert (found["env"]["ACCELERATE_USE_FSDP"], found["each"], plugin.fsdp_version) == ("true", "4", 2)
    assert (plugin.reshard_after_forward, isinstance(plugin.cpu_offload, CPUOffloadPolicy)) == (reshards, offloads)
    assert (plugin.auto_wrap_policy, plugin.state_dict_type.name) == (transformer_auto_wrap_policy, "FULL_STATE_DICT")
    assert ("ACCELERATE_USE_PARALLELISM_CONFIG" in found["env"]) == bool(mesh)
    assert (found["mesh"].dp_replicate_size, found["mesh"].dp_shard_size) == (mesh or (1, 1))


def test_a_job_is_requeued_only_on_request():
    def directives(*settings):
        return set((dry_run("--submit", "cluster.time=60", *settings) / "job.sbatch").read_text().splitlines())

    assert directives("cluster.max_requeues=3") - directives() == {"#SBATCH --requeue"}
    assert directives() >= {"#SBATCH --no-requeue", "#SBATCH --signal=B:USR1@600"}


@pytest.mark.system
def test_the_scripts_pass_shellcheck():
    launch = dry_run("--submit", "cluster.nodes=2", "compute.precision=bf16")
    checked = subprocess.run([SHELLCHECK, launch / "run.sh", launch / "job.sbatch"], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_the_default_folder_follows_the_script_and_its_arguments_alone():
    def starter(*words):
        return command("launch", "--dry-run", *words).splitlines()[0]

    assert starter(WAITS) == starter(f"./{WAITS}", "strategy=zero2")
    assert len({starter(WAITS), starter(WAITS, "--", ""), starter(WAITS, "--", "a"), starter("code/trains.py")}) == 4


@pytest.mark.parametrize(
    "line",
    [
        *("train run", "train run.dir=run", "submit run.dir=run", "train model=./run"),
        *("export run", "evaluate run", "report run", "chat run"),
    ],
)
def test_other_commands_say_why_they_do_not_apply(line):
    dry_run()
    with pytest.raises(UserError, match="is a run of your own script"):
        command(*line.split())


def test_a_training_run_is_not_taken_over():
    with editing_state(RunFolder(dry_run().parent)) as state:
        state.user_script = None
    with pytest.raises(UserError, match="holds a run of `shardwise train`"):
        dry_run()
    assert status("run").user_script is None


ASKED, RAISED = Exit(reason=Reason.TIME_LIMIT), Exit(0, Reason.ERROR, "ValueError on rank 0", is_explained=True)


@pytest.mark.parametrize(
    ("exits", "state", "message"),
    [
        ([ASKED, Exit(status=0)], "stopped", None),
        ([ASKED, RAISED, Exit(1, status=-15)], "stopped", None),
        ([RAISED, Exit(reason=Reason.SIGNAL)], "failed", "ValueError on rank 0"),  # srun ends the other nodes
        ([Exit(1, status=3), Exit(reason=Reason.SIGNAL)], "failed", "Rank 1 ended with status 3."),
        ([RAISED, Exit(1, status=-11)], "failed", "Rank 1 was killed by SIGSEGV."),
    ],
)
def test_how_a_script_ended(exits, state, message):
    printed = Output(out_of_memory="CUDA out of memory", raised="KeyError: which it got over")
    verdict = judge(Facts(exits, printed, is_script=True))
    assert (verdict.state, verdict.message) == (state, message)


@pytest.mark.parametrize(("why", "state"), [("NodeDown", "failed"), (None, "stopped")])
def test_slurms_signal_is_a_failure_when_a_node_has_died(why, state):
    facts = Facts([Exit(reason=Reason.SIGNAL)], job=JobFacts("1", "COMPLETING", why), is_script=True)
    assert judge(facts).state == state
