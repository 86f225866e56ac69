"""Whole runs on a GPU, in bf16. Each is compared with the plain run of its method: DDP on one device, eagerly."""

import json
import re
import subprocess

import pytest

from tests.gpu.runs import PROMPT, REHEARSAL, RUNS, STEPS, needs_gpu, settings_of
from tests.processes import shardwise
from tests.runs.project import eval_lines

pytestmark = needs_gpu

# Rounding to bf16 changes each update a little, so two curves part in proportion to how far they have come.
SHARE_OF_FALL = 0.02


def each(*names):
    return pytest.mark.parametrize("run_name", names)


def fall(run):
    losses = run.curve("loss")
    assert losses[0] - losses[-1] > 0.2, f"too little was learned for a wrong update to show: {losses}"
    return losses[0] - losses[-1]


@each(*RUNS)
def test_the_fast_paths_were_chosen(runs, run_name):
    settings, run = settings_of(run_name), runs[run_name]
    method = settings["method"]
    applies = {
        "flash_attention": not REHEARSAL,
        "cascade_attention": REHEARSAL,
        "fused_norm": True,
        "fused_adapter": method != "full",
        "fused_dequantise": method == "qlora",
        "fused_loss": True,
        "fused_head_gradient": method == "full" and not REHEARSAL,
        "fused_optimizer": True,
        "compile": settings["compute.compile"] != "false",
    }
    used = set(run.launches[-1]["fast_paths"]) - {"flash_attention_3"}  # a package of its own
    assert used == {name for name in applies if applies[name]}, run.output
    assert not re.search("is left out|goes on eagerly", run.output), run.output
    assert (run.launches[-1]["layout"]["hardware"] == "cpu") == REHEARSAL


@each(*(name for name in RUNS if name != settings_of(name)["method"]))
def test_it_learns_what_the_plain_run_does(runs, run_name):
    run, plain = runs[run_name], runs[settings_of(run_name)["method"]]
    assert run.curve("step") == list(range(1, STEPS + 1))
    assert run.curve("loss")[0] == pytest.approx(plain.curve("loss")[0], abs=5e-3)
    assert run.curve("loss") == pytest.approx(plain.curve("loss"), abs=SHARE_OF_FALL * fall(plain))
    assert run.curve("grad_norm") == pytest.approx(plain.curve("grad_norm"), rel=0.05)
    assert sum(run.curve("computed_tokens")) < sum(run.curve("tokens")), "the prompt was not shared"


@each("full", "lora", "qlora", "full-compiled", "lora-compiled")
def test_the_predicted_memory_is_what_is_measured(runs, run_name):
    (launch,) = runs[run_name].launches
    predicted, measured = launch["predicted"]["memory_gib"]["peak_allocated"], launch["measured"]["peak_memory_gib"]
    if REHEARSAL:  # a CPU's figure is the whole process
        assert measured > predicted > 0
    else:
        assert measured == pytest.approx(predicted, rel=0.1)


@each("zero2-offload", "zero3-offload", "fsdp-offload")
def test_offload_takes_the_state_off_the_device(runs, run_name):
    (launch,), (plain,) = runs[run_name].launches, runs["full"].launches
    assert launch["layout"]["offload"] == settings_of(run_name)["offload"]
    if not REHEARSAL:  # where the device is the host
        moments = plain["predicted"]["memory_gib"]["optimizer"]
        assert launch["measured"]["peak_memory_gib"] < plain["measured"]["peak_memory_gib"] - moments / 2


@each("zero3")
def test_prompts_are_answered_after_zero3(runs, run_name):
    run = runs[run_name]
    assert "not answered" not in run.output, run.output
    (sample,) = json.loads((run.folder / "samples.json").read_text())
    assert sample["prompt"] == PROMPT
    assert sample["after"] not in ("", sample["before"])


@each("capped")
def test_running_out_of_memory_steps_down(runs, run_name):
    run = runs[run_name]
    first, *_, last = run.launches
    assert (first["reason"], last["reason"]) == ("out_of_memory", "finished"), run.output
    assert first["layout"]["compute.gradient_checkpointing"] == "none"
    assert last["layout"]["compute.gradient_checkpointing"] != "none"


@each("qlora-compiled")
def test_the_merged_model_is_the_one_that_qlora_trained(runs, run_name, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    run, device = runs[run_name], "cpu" if REHEARSAL else "cuda"
    shardwise("export", run.folder, "--merge", "--dtype", "fp32", "--output", tmp_path / "merged")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=torch.float32).to(device)
    total = labels = 0
    for row in runs.eval_rows:
        inputs = {key: torch.tensor([value], device=device) for key, value in row.items()}
        count = int((inputs["labels"][:, 1:] >= 0).sum())
        with torch.no_grad():
            total, labels = total + count * float(model(**inputs).loss), labels + count
    _, trained = eval_lines(run.lines)
    assert total / labels == pytest.approx(trained["eval_loss"], abs=5e-3)
    assert trained["eval_loss"] < run.curve("loss")[0] - fall(run) / 2


@each("zero3")
def test_answers_are_generated_beside_zero3_and_choose_the_best(runs, run_name):
    run = runs[run_name]
    assert ["eval_exact_match" in line for line in eval_lines(run.lines)] == [True, True], run.output
    assert (run.folder / "best/config.json").exists()
    assert "has no score" not in run.output, run.output


@each("qlora-compiled")
@pytest.mark.parametrize("has_room", [True, False])
def test_evaluate_finds_the_runs_own_losses(runs, run_name, has_room):
    run, settings = runs[run_name], ["eval.generate=all", f"eval.max_new_tokens={3 + has_room}"]
    settings += [] if has_room else ["hardware.memory_gib=0.0001"]
    assert ("have no room" in shardwise("evaluate", run.folder, *settings)) != has_room
    scores = json.loads(shardwise("evaluate", run.folder, *settings, "--json", stderr=subprocess.DEVNULL))
    losses = [line["eval_loss"] for line in eval_lines(run.lines)]
    assert [scores["base"]["loss"], scores["tuned"]["loss"]] == pytest.approx(losses, abs=5e-3)
