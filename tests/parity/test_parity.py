"""The strategy never changes the result, and each strategy really ran."""

import math
import re

import pytest

from shardwise.checkpoint.format import Checkpoint
from shardwise.checkpoint.reader import read_state
from tests.objectives import plain
from tests.parity.cases import (
    FIRST_SCALE,
    GROWTH_UPDATES,
    MAX_GRAD_NORM,
    MODELS,
    OVERFLOWS_AT,
    SAVE_AT,
    STEPS,
    each_case,
)
from tests.tiny import blueprint_of

FP32 = {"loss": 1e-5, "grad_norm": 1e-4}
NO_FLASH = ("gpt_oss", "deepseek_v3")  # sinks; heads of 12


def curve(steps):
    return [(step["loss"], step["grad_norm"]) for step in steps]


def within(steps, loss, grad_norm):
    return [(pytest.approx(value, abs=loss), pytest.approx(norm, rel=grad_norm)) for value, norm in curve(steps)]


def final_state(folder, kind):
    return dict(read_state(Checkpoint(folder / "checkpoints" / f"step-{STEPS:08d}"), kind))


def both_runs(parity, case):
    """From the base model, and from a checkpoint that another case or the reference wrote."""
    result, reference, folder = parity.result(case), parity.reference(case), parity.root / case.name
    yield result, reference["steps"], folder
    yield result["continued"], reference["steps"][SAVE_AT:], folder / "continued"


@each_case(lambda case: case.settings["precision"] == "fp32")
def test_fp32_matches_the_reference(parity, case):
    reference = parity.reference(case)
    assert any(step["grad_norm"] > MAX_GRAD_NORM for step in reference["steps"]), "clipping is not exercised"
    assert parity.result(case)["sequence_losses"] == pytest.approx(reference["sequence_losses"], rel=1e-5)
    for result, expected_steps, folder in both_runs(parity, case):
        assert curve(result["steps"]) == within(expected_steps, **FP32)
        assert result["eval_loss"] == pytest.approx(reference["eval_loss"], abs=1e-5)
        weights = final_state(folder, "weights")
        assert weights.keys() == reference["weights"].keys()
        assert max((weights[name] - value).abs().max() for name, value in reference["weights"].items()) < 1e-4
        for kind in ("exp_avg", "exp_avg_sq"):
            moments, largest = final_state(folder, kind), max(v.abs().max() for v in reference[kind].values())
            assert max((moments[name] - value).abs().max() for name, value in reference[kind].items()) < 1e-3 * largest


@each_case(lambda case: case.settings["precision"] != "fp32")
def test_16_bits_follow_the_reference(parity, case):
    reference, is_pure = parity.reference(case), case.settings["precision"] == "pure_bf16"
    for result, expected_steps, folder in both_runs(parity, case):
        assert curve(result["steps"]) == within(expected_steps, loss=5e-3, grad_norm=3e-2)
        # fp16 can come that near. The next test shows that it ran: fp32 would not overflow, nor give such products.
        if case.settings["precision"] != "fp16":
            assert curve(result["steps"]) != within(expected_steps, **FP32), "this ran in fp32"
        for rank in result["ranks"]:
            assert rank["dtypes"] == ["torch.bfloat16" if is_pure else "torch.float32"]
            assert rank["buffer_dtypes"] == ["torch.float32"]
        if not is_pure:
            # Norms are near 1, where bf16's steps of 0.004 to 0.008 would swallow an update or spoil the start.
            weights = final_state(folder, "weights")
            error = sum((weights[name] - value).abs().mean() for name, value in reference["weights"].items())
            moved = sum((reference["initial"][name] - v).abs().mean() for name, v in reference["weights"].items())
            assert error < 0.05 * moved


@each_case(lambda case: case.settings["precision"] == "fp16")
def test_a_step_that_overflows_on_one_rank_is_repeated_on_all(parity, case):
    """The scale halves at steps 1, 2 and 5, and doubles before step 4. Without a donor, the checkpoint is of fp32."""
    assert (OVERFLOWS_AT, GROWTH_UPDATES, FIRST_SCALE, SAVE_AT) == ((1, 2, 5), 3, 1024, 3)
    unbroken = [[1024, 512], [512, 256], [256], [512], [512, 256], [256]]
    continued = unbroken[SAVE_AT:] if case.donor else [[2048], [2048, 1024], [1024]]
    result = parity.result(case)
    for run, expected in ((result, unbroken), (result["continued"], continued)):
        assert [step["loss_scale"] for step in run["steps"]] == [scales[-1] for scales in expected]
        for rank in run["ranks"]:
            assert [each["scales"] for each in rank["attempts"]] == expected
            assert rank["product_dtype"] == "torch.float16" or "compile" in case.settings


@each_case()
def test_the_strategy_really_ran(parity, case):
    result, strategy = parity.result(case), case.strategy
    ranks, tensor, pipeline = result["ranks"], case.degree("tensor"), case.degree("pipeline")
    assert len(ranks) == case.ranks

    is_zero, is_fsdp = strategy.startswith("zero"), strategy.startswith("fsdp")
    if is_fsdp and case.ranks > 1:  # the watchdog must speak before the library gives up
        assert {minutes for rank in ranks for minutes in rank["group_minutes"]} == {60}
    is_fsdp &= case.ranks > tensor * pipeline or case.settings["offload"] != "none"  # or it has nothing to do
    plain = "DistributedDataParallel" if case.ranks > 1 and strategy == "ddp" else "PackedModel"
    assert {rank["wrapper"] for rank in ranks} == {
        "DeepSpeedEngine" if is_zero else "FSDPPackedModel" if is_fsdp else plain
    }
    if is_zero:
        device = {"none": None, "nvme": "nvme"}.get(case.settings["offload"], "cpu")
        assert {(rank["zero_stage"], rank["zero_offload"]) for rank in ranks} == {(int(strategy[-1]), device)}
    if is_fsdp and "compile" not in case.settings:
        keeps_weights = strategy in ("fsdp_shard_grad_op", "fsdp_no_shard") or "after_forward=false" in case.line
        assert {rank["gathered_after_forward"] for rank in ranks} == {keeps_weights}

    shards = case.ranks // (tensor * pipeline)
    if strategy in ("ddp", "zero0", "fsdp_no_shard"):
        shards = 1
    if strategy == "fsdp_hybrid_shard":
        shards = case.degree("group") * case.degree("context")
    trained = sum(value.numel() for value in parity.reference(case)["weights"].values())
    held = sum(rank["optimizer"] for rank in ranks) / case.ranks
    if tensor == pipeline == 1:
        assert held == pytest.approx(trained / shards)
    else:  # norms, experts, half of each adapter and a tied embedding are in several places
        assert trained / (shards * tensor * pipeline) <= held < trained / shards
    if case.settings["method"] == "full":
        weights = sum(rank["weights"] for rank in ranks) / case.ranks
        assert weights == pytest.approx(trained if strategy in ("zero1", "zero2") else held, rel=0.01)

    layers = parity.architecture(case).depth
    assert sum(rank["layers"] for rank in ranks) == layers * case.ranks // pipeline
    assert min(rank["layers"] for rank in ranks) >= 1


@each_case(lambda case: case.strategy in ("zero2", "zero3"))
def test_deepspeeds_options_took_effect_where_they_were_set(parity, case):
    for found in (rank["zero_tuning"] for rank in parity.result(case)["ranks"]):
        if case.strategy == "zero2":
            assert (found["bucket"], found["overlaps"]) == ((500, True) if "zero." in case.line else (2000, False))
        elif case.settings["offload"] == "nvme":  # for the optimizer's state, and for the weights
            assert found["aio"] == [[65536, 3, 2] if "aio." in case.line else [2**20, 8, 1]] * 2
        elif case.settings["method"] == "full":  # one sub-group with weight decay, and one without
            assert found["always_gathered"] == (found["sub_groups"] == 2) == ("zero." in case.line)


@each_case(
    lambda case: case.launch == "2 ranks" and "full_shard" in case.line and not re.search("tensor|pipe", case.line)
)
def test_fsdps_options_took_effect_where_they_were_set(parity, case):
    ranks = parity.result(case)["ranks"]
    assert any(rank["gathered_before_forward"] for rank in ranks) == ("after_backward=false" in case.line)
    if "prefetch" in case.line:
        assert [rank["prefetched"] for rank in ranks] == [{"forward": 3, "backward": 2}] * 2


def has_plain_attention(parity, case):
    if case.model in MODELS:
        return case.model != "mistral"  # which has a window in every layer
    model = parity.architecture(case)
    return model.packing != "single" and any(k.heads and not (k.window or k.has_cap_or_sinks) for k in model.kinds)


@each_case()
def test_the_fast_paths_were_used(parity, case):
    method, on_gpu, result = case.settings["method"], "gpu" in case.launch, parity.result(case)
    applies = {
        "fused_norm": case.model in MODELS or "fused_norm" not in parity.architecture(case).obstacles,
        "fused_loss": "fused_loss" not in case.settings,
        "fused_optimizer": "fused_optimizer" not in case.settings,
        "fused_adapter": method != "full",
        "fused_dequantise": method == "qlora",
        "fused_head_gradient": on_gpu and (method == "full" or "lm_head" in case.line),
        "flash_attention": on_gpu and case.settings["precision"] != "fp32" and case.model not in NO_FLASH,
        "cascade_attention": not on_gpu and has_plain_attention(parity, case),
        "compile": "compile" in case.settings,
        "offload_activations": "to_host" in case.settings,
    }
    for rank in result["ranks"] + result["continued"]["ranks"]:
        assert set(rank["fast_paths"]) - {"flash_attention_3"} == {name for name in applies if applies[name]}
        if applies["compile"]:  # one for each kind of layer, and two for the loss on the stage that has it
            kinds = 2 if case.model == "qwen2" else 1
            assert rank["graphs"] in (kinds, kinds + 2) if case.degree("pipeline") > 1 else rank["graphs"] == kinds + 2


@each_case(lambda case: "compile" not in case.settings)
def test_the_layers_did_the_work_that_is_reported(parity, case):
    result = parity.result(case)
    tokens, computed = (sum(step[key] for step in result["steps"]) for key in ("tokens", "computed_tokens"))
    sequences, is_single = parity.sequences(case), case.model == "bloom"
    given = sum(len(row["input_ids"]) for row in sequences)
    assert tokens == given or (is_single and case.objective == "orpo")  # whose prompt is then a sequence of its own
    # A step needs no pass but its own, unless a pair cannot run together or KTO scores its mismatches.
    scores = any(rank["scored_rows"] for rank in result["ranks"])
    assert scores == (case.objective == "kto" or (is_single and case.objective != "sft"))
    if case.settings.get("share") == "false" or is_single:
        assert computed == tokens
    elif case.settings["tokens"] == "1":  # nothing to share with, so only what follows the last label is spared
        last_labels = (max(2, *(at for at, label in enumerate(row["labels"]) if label != -100)) for row in sequences)
        assert computed == sum(last_labels)
    elif case.rows == "pairs":
        assert computed <= tokens - sum(row["labels"].count(-100) for row in sequences[::2]), "a prompt ran twice"
    elif case.ranks == 1:
        assert computed < tokens

    # Beyond that, only an idle replica's two tokens, and the evening out of a tensor or context split.
    copies = case.degree("pipeline")
    rows, calls = (sum(rank[key] for rank in result["ranks"]) / copies for key in ("rows", "layer_calls"))
    assert computed <= rows <= computed + (0 if case.ranks == 1 else 2 * calls)

    recomputes = {rank["norm_calls"] > rank["layer_calls"] for rank in result["ranks"]}
    assert recomputes == {case.settings["recompute"] != "none"}


@each_case(lambda case: case.settings["recompute"] == "full")
def test_inputs_came_back_from_the_host_and_tiles_ran_where_asked(parity, case):
    savings = [rank["savings"] for rank in parity.result(case)["ranks"]]
    assert {"to host" in each for each in savings} == {"to_host" in case.settings}
    assert any("from host" in each for each in savings) == ("to_host" in case.settings)
    assert {"tiles" in each for each in savings} == {"tiles" in case.settings}


def test_the_balancing_loss_has_the_gradient_of_transformers_own(parity):
    import torch
    from transformers import AutoModelForCausalLM

    from shardwise.data.packing import micro_batch
    from shardwise.data.store import TokenSequence
    from shardwise.model.batch import Batch
    from shardwise.model.build import allocate, meta_model
    from tests.parity import reference

    folder, cpu, row = parity.root / "mixtral", torch.device("cpu"), max(parity.rows, key=lambda r: len(r["labels"]))
    tokens, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])

    def stock_gradients(weight):
        stock = AutoModelForCausalLM.from_pretrained(folder, router_aux_loss_coef=weight).train()
        stock(input_ids=tokens, labels=labels, output_router_logits=True).loss.backward()
        return stock, {name: parameter.grad for name, parameter in stock.named_parameters()}

    (stock, expected), (_, without) = stock_gradients(0.5), stock_gradients(0.0)
    model = meta_model(blueprint_of(folder, "model.balancing_loss=0.5", fast_paths={"fused_loss"}))
    allocate(model, cpu, cpu)
    model.load_state_dict(
        {f"stock.{name}".replace("stock.lm", "lm"): value for name, value in stock.state_dict().items()}
    )
    loss = model.train()(Batch(micro_batch([TokenSequence(tokens[0].numpy(), labels[0].numpy())], share=False), cpu))
    (loss / reference.label_count([row])).backward()

    assert loss.item() == pytest.approx(reference.summed_loss(stock, row).item(), rel=1e-5), "it is not reported"
    assert max((expected[name] - without[name]).abs().max() for name in expected) > 1e-3
    for name, parameter in model.stock_parameters().items():
        assert (parameter.grad - expected[name]).abs().max() < 1e-6, name


@each_case(lambda case: case.settings["offload"] == "nvme")
def test_nvme_offload_wrote_swap_files(parity, case):
    files = parity.result(case)["ranks"][0]["swap_files"]
    for rank in range(case.ranks):
        is_large = case.settings["precision"] == "fp32"  # in 16 bits a rank's piece of a weight is too small to swap
        assert any(f"params/rank{rank}/" in file for file in files) == is_large
        if case.settings["method"] == "full":  # the adapters' state is too small for DeepSpeed to swap
            assert any(f"optimizer/rank{rank}/" in file for file in files)


@each_case(lambda case: case.ranks == 2 and case.settings["precision"] == "fp32")
def test_plain_transformers_reproduces_the_evaluation_loss(parity, case, tmp_path):
    """This process never ran an engine, so it sees only what is in the exported folder."""
    from peft import PeftModel

    from shardwise.checkpoint.huggingface import write_export
    from shardwise.config import compose
    from tests.parity import reference

    result, base, method = parity.result(case), parity.root / case.model, case.settings["method"]
    config = compose(None, case.overrides(parity.root))
    checkpoint = Checkpoint(parity.root / case.name / "checkpoints" / f"step-{STEPS:08d}")
    (tmp_path / "skeleton").mkdir()
    (tmp_path / "skeleton/config.json").write_bytes((base / "config.json").read_bytes())

    write_export(config, checkpoint, tmp_path / "skeleton", tmp_path / "whole", base, merge=method != "full")
    whole, report = type(reference.load(base, "full")).from_pretrained(
        tmp_path / "whole", output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    models = [whole]
    if method != "full":
        write_export(config, checkpoint, tmp_path / "skeleton", tmp_path / "adapter")
        models.append(PeftModel.from_pretrained(reference.load(base, method), tmp_path / "adapter"))
    loss, rows = reference.supervised, parity.held_out(case)
    if case.objective != "sft":
        loss = plain.loss_of(config.objective, reference.load(base, method), held_out=rows)
    for model in models:
        assert math.isclose(loss(model, rows).item(), result["eval_loss"], abs_tol=1e-5)
