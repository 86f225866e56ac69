import json
import re
import shlex
import sys

from shardwise.cli.plan import plan
from shardwise.config import compose
from shardwise.planner.resolve import resolve
from tests.processes import run
from tests.tiny import SHAPE, save_rows, token_rows

CLUSTER = ["model=llama3_70b", "hardware=h100_80gb", "cluster.nodes=4"]

_WITHOUT_TORCH = """
import sys
from shardwise.cli import main
try:
    main()
finally:
    assert not {"torch", "transformers", "huggingface_hub"} & set(sys.modules)
"""


def test_json_has_the_promised_fields_and_needs_neither_torch_nor_the_hub():
    result = run([sys.executable, "-c", _WITHOUT_TORCH, "plan", *CLUSTER, "--json"])
    assert result.returncode == 0, result.stdout
    printed = json.loads(result.stdout)
    assert printed["parameters"] == 70_553_706_496
    fits = [candidate["fits"] for candidate in printed["candidates"]]
    assert fits == sorted(fits, reverse=True) and fits[0] and not fits[-1]
    for candidate in printed["candidates"]:
        memory = candidate["memory_gib"]
        *parts, peak, total = memory.values()
        assert list(memory) == [
            "weights",
            "gradients",
            "optimizer",
            "activations",
            "logits",
            "buffers",
            "peak_allocated",
            "total",
        ]
        assert max(parts) < peak <= sum(parts) and peak < total
        assert candidate["tokens_per_s_per_device"] > 0 and candidate["host_gib"] > 0
        assert set(CLUSTER) < set(candidate["overrides"])


def test_the_table_ends_with_a_command_that_gives_its_first_row(capsys):
    plan(CLUSTER)
    lines = capsys.readouterr().out.splitlines()
    first_row = lines[next(index for index, line in enumerate(lines) if line.startswith("strategy")) + 1]
    program, verb, *settings = shlex.split(lines[-2])
    resolved = resolve(compose(None, settings), None)
    assert (program, verb) == ("shardwise", "submit")
    assert first_row.startswith(resolved.config.strategy.name)
    assert f" {resolved.prediction.memory_gib['total']:.1f} " in first_row
    assert lines[-1].startswith("It is limited by")


def test_a_row_of_the_table_can_be_typed_as_it_is_printed(capsys):
    plan([*CLUSTER, "parallel.pipeline=2", "compute.gradient_checkpointing=full"])
    above, below, *rows = capsys.readouterr().out.split("\n\n")[1].splitlines()
    starts = [word.start() for word in re.finditer(r"\S+", below)][:3]
    keys = [(above[start:].partition(" ")[0] + below[start:].partition(" ")[0]) for start in starts]
    assert keys == ["strategy", "compute.micro_tokens", "compute.gradient_checkpointing"]
    for row in rows:
        typed = [*map("=".join, zip(keys, row.split(), strict=False)), *row[below.index("with") :].split()]
        config = compose(None, typed)
        assert config.parallel.pipeline == 2 and config.parallel.schedule != "auto"


def test_gradient_checkpointing_that_was_asked_for_is_not_blamed_on_memory(capsys):
    plan(["model=llama3_1b", "hardware=h100_80gb", "cluster.devices=1", "compute.gradient_checkpointing=full"])
    assert "It is limited by compute.gradient_checkpointing=full, which takes" in capsys.readouterr().out


def test_when_nothing_fits_it_says_what_would(capsys):
    plan(["model=llama3_8b", "hardware=rtx_4090"])
    printed = capsys.readouterr().out
    assert "Nothing fits" in printed and "  method=lora\n" in printed
    assert "shardwise" not in printed


def test_with_data_it_gives_hours(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"model_type": "llama"}))
    rows = save_rows(tmp_path / "rows.jsonl", token_rows(40))
    plan([f"model.name={tmp_path}", f"data.path={rows}", "data.max_length=64", "hardware=a100_80gb"])
    printed = capsys.readouterr().out
    assert "5 steps of 8 examples" in printed and "GPU-hours" in printed and " <0.01 " in printed
    assert "too small to fill 8 devices" in printed
