"""What differs between releases of torch. `make test-oldest` runs this too."""

import tomllib

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from shardwise.compat import VARLEN_GQA
from shardwise.config import compose
from shardwise.doctor import software
from tests.processes import REPOSITORY


@pytest.mark.parametrize("window", [-1, 4])
def test_flash_attention_takes_fewer_key_heads(window):
    """As far as it goes without a GPU: the arguments, and the shapes that compiling sees, both ways."""
    query, key, value = (
        torch.empty(tokens, heads, 16, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for tokens, heads in ((9, 4), (12, 2), (12, 2))
    )
    bounds = torch.empty(3, dtype=torch.int32, device="meta")
    output = varlen_attn(query, key, value, bounds, bounds, 5, 8, scale=0.25, window_size=(window, 0), **VARLEN_GQA)
    gradients = torch.autograd.grad(output, (query, key, value), torch.empty_like(output))
    assert [each.shape for each in (output, *gradients)] == [query.shape, query.shape, key.shape, value.shape]


@pytest.mark.parametrize(
    ("version", "status"), [("2.11.0+cu126", "ok"), ("2.13.0", "ok"), ("2.14.1", "ok"), ("2.10.0", "failed")]
)
def test_the_doctor_accepts_each_supported_torch_and_no_deepspeed(monkeypatch, version, status):
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    monkeypatch.setattr(software.metadata, "requires", lambda name: declared)
    installed = software.tested_versions() | {"torch": version, "deepspeed": None}
    monkeypatch.setattr(software, "_installed", installed.get)
    for strategy, deepspeed in (("auto", "absent"), ("zero2", "failed")):
        findings = [*software.libraries(), *software.extras(compose(None, [f"strategy={strategy}"]))]
        found = [(each.topic, each.status) for each in findings if each.topic in ("torch", "deepspeed")]
        assert found == [("torch", status), ("deepspeed", deepspeed)]
