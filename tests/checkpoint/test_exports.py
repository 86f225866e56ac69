"""`export` and `chat` on run folders."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from shardwise.checkpoint import huggingface as writing
from shardwise.checkpoint.export import export
from shardwise.cli import app
from shardwise.commands.chat import Chat
from shardwise.data.template import prompt_ids
from shardwise.errors import RunError, UserError
from shardwise.run.best import Best, BestFolder
from shardwise.stored.tokenizer import load_tokenizer
from tests.data.toys import chat
from tests.model.folders import edit_json, save_chat_model, save_checkpoint, stopped_run, trained_values
from tests.tiny import editing_state

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("original"), dtype="bfloat16")


@pytest.fixture
def base(original, tmp_path):
    return shutil.copytree(original, tmp_path / "base")


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def weights(folder):
    (path,) = folder.glob("*.safetensors")
    return load_file(path)


def test_each_dtype_has_its_own_folder_and_says_what_it_holds(base):
    run = stopped_run(base, "compute.precision=bf16")
    for option, folder, dtype in [
        ([], "model", "bfloat16"),
        (["--dtype", "fp16"], "exports/step-2-fp16", "float16"),
        (["--dtype", "fp32"], "exports/step-2-fp32", "float32"),
    ]:
        result = CliRunner().invoke(app, ["export", str(run.path), *option], catch_exceptions=False)
        assert result.stdout.strip() == str(run.path / folder)
        settings = json.loads((run.path / folder / "config.json").read_text())
        assert (settings["dtype"], settings["torch_dtype"]) == (dtype, dtype)
        expected = trained_values(run.config(), base)[QUERY].to(getattr(torch, dtype))
        torch.testing.assert_close(weights(run.path / folder)[QUERY], expected, rtol=0, atol=0)


def test_a_kill_while_the_best_model_is_written_leaves_no_model_behind(base, tmp_path, monkeypatch):
    run, killed = stopped_run(base), tmp_path / "killed"
    monkeypatch.setattr(writing, "write_model", lambda *_: shutil.copytree(run.path, killed))
    before = set(contents(run.path))
    write = partial(writing.write_export, run.config(), None, run.skeleton, base=base)
    run.best.replace(Best(step=0, select="eval_loss", scores={}), write)
    assert set(contents(killed)) > before
    BestFolder(killed).tidy()
    assert set(contents(killed)) == before


@pytest.mark.parametrize(("change", "is_notable"), [(2e-5, True), (2e-2, False)])
def test_a_merge_says_how_much_of_the_adapter_it_rounds_away(base, caplog, change, is_notable):
    run = stopped_run(base, "method=lora", "compute.precision=bf16", change=change)
    exact, before = weights(export(run.path, merge=True, dtype="fp32")), weights(base)
    assert "rounds" not in caplog.text
    rounded = weights(export(run.path, merge=True))
    whole, kept = (torch.cat([(each[n].float() - before[n]).flatten() for n in before]) for each in (exact, rounded))
    lost = 100 * (1 - kept @ whole / (whole @ whole)).item()
    shares = [int(share) for share in re.findall(r"bf16 rounds (\d+)% of it away.*--dtype fp32", caplog.text)]
    assert shares == ([round(lost)] if is_notable else [])


@pytest.mark.parametrize(
    ("method", "value", "dtype", "message"),
    [
        ("full", torch.nan, None, f"{QUERY} has values that are not finite"),
        ("full", 1e5, "fp16", f"{QUERY} has values too large.*--dtype"),
        ("lora", torch.inf, None, "q_proj.lora_A.weight has values that are not finite"),
    ],
)
def test_weights_that_are_not_finite_are_not_exported(base, method, value, dtype, message):
    run = stopped_run(base, f"method={method}")
    values = trained_values(run.config(), base)
    next(tensor for name, tensor in values.items() if "q_proj" in name)[3, 5] = value
    save_checkpoint(run, 3, values)
    with pytest.raises(RunError, match=message):
        export(run.path, dtype=dtype)
    assert run.state().state == "stopped"
    assert [path.parent.name for path in run.path.rglob("*.safetensors")] == ["step-00000003"]


@pytest.mark.parametrize("method", ["full", "lora"])
def test_the_finished_model_stands_in_for_deleted_checkpoints(base, tmp_path, method):
    run = stopped_run(base, f"method={method}")
    options = [{}, {"merge": True}, {"dtype": "fp16", "step": 2}]
    before = [contents(export(run.path, output=tmp_path / f"before-{n}", **each)) for n, each in enumerate(options)]
    export(run.path)
    shutil.rmtree(run.checkpoints)
    assert export(run.path) == run.model
    after = [contents(export(run.path, output=tmp_path / f"after-{n}", **each)) for n, each in enumerate(options)]
    assert after == before
    with pytest.raises(UserError, match=r"no checkpoint of step 1\. Choose from 2"):
        export(run.path, step=1)


def test_an_output_never_harms_what_is_there(base, tmp_path, monkeypatch):
    run = stopped_run(base)
    export(run.path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "to-base").symlink_to(base)
    (tmp_path / "to-checkpoints").symlink_to(run.checkpoints)
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.chdir(tmp_path / "empty")
    before = contents(tmp_path)
    beside = ("data.jsonl", "data.jsonl/out", "base", "to-base", "to-checkpoints/out", "loop", "x" * 300)
    inside = (run.path, run.model, run.model / "out", run.checkpoints / "step-00000009", run.stop_file)
    for output in (Path(), Path(".."), *(tmp_path / name for name in beside), *inside):
        with pytest.raises(UserError, match="--output"):
            export(run.path, output=output)
    assert contents(tmp_path) == before

    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to("empty")
    assert export(run.path, output=Path("link")) == Path("link")
    assert Path("link").is_symlink()
    assert contents(Path("empty")) == contents(run.model)


def meanwhile(monkeypatch, action):
    """Does it once, just after an export has begun its draft."""
    original = writing.make_tokenizer_portable

    def interrupted(folder):
        monkeypatch.setattr(writing, "make_tokenizer_portable", original)
        action()
        original(folder)

    monkeypatch.setattr(writing, "make_tokenizer_portable", interrupted)


def test_an_export_outlasts_the_pruning_of_its_checkpoint(base, tmp_path, monkeypatch):
    run = stopped_run(base)
    meanwhile(monkeypatch, lambda: save_checkpoint(run, 3, trained_values(run.config(), base, change=1)))
    found = weights(export(run.path, output=tmp_path / "out"))
    torch.testing.assert_close(found, trained_values(run.config(), base), rtol=0, atol=0)
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-00000003"]


def test_two_exports_of_one_step_both_succeed(base, monkeypatch):
    run, quicker = stopped_run(base), []
    meanwhile(monkeypatch, lambda: quicker.append(export(run.path, dtype="fp32")))
    assert [export(run.path, dtype="fp32")] == quicker == list((run.path / "exports").iterdir())
    torch.testing.assert_close(weights(quicker[0]), trained_values(run.config(), base), rtol=0, atol=0)


def test_a_moved_base_is_found_once_it_is_recorded(base):
    run = stopped_run(base, "method=lora")
    moved = base.rename(base.with_name("moved"))
    for command in (lambda: export(run.path, merge=True), lambda: Chat(run.path, base=True)):
        with pytest.raises(UserError, match="repeat the train command with model=NEW_PATH"):
            command()
    with editing_state(run) as state:
        state.inputs["weights"] = str(moved)
    assert weights(export(run.path, merge=True)).keys() == weights(moved).keys()
    assert json.loads((export(run.path) / "adapter_config.json").read_text())["base_model_name_or_path"] == str(moved)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_chat_is_greedy_whatever_the_generation_config(base, method):
    sampling = {"do_sample": True, "top_k": 1, "repetition_penalty": 50.0, "no_repeat_ngram_size": 1, "num_beams": 2}
    edit_json(base / "generation_config.json", **sampling, suppress_tokens=list(range(3, 200)))
    run = stopped_run(base, f"method={method}")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(export(run.path, merge=True)), load_tokenizer(run.skeleton)
    prompt, reply = prompt_ids(tokenizer, chat("Hi")), []
    for _ in range(12):
        reply.append(model(torch.tensor([prompt + reply])).logits[0, -1].argmax().item())
    assert Chat(run.path).say("Hi", max_tokens=12) == tokenizer.decode(reply, skip_special_tokens=True).strip()


def test_sampling_follows_the_generation_config(base):
    edit_json(base / "generation_config.json", do_sample=True, top_k=1)
    conversation = Chat(stopped_run(base).path)
    greedy = conversation.say("Hi", max_tokens=8)
    conversation.reset()
    assert conversation.say("Hi", max_tokens=8, temperature=5.0) == greedy
