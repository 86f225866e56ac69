"""The settings that torch's GPU allocator is given. Only the allocation on the device is pretended."""

import platform

import pytest
import torch

from shardwise.compat import try_allocator_settings
from shardwise.config import compose
from shardwise.errors import UserError
from shardwise.worker import allocator

OLD, NEW = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
ON, OFF, PINNED = "expandable_segments:True", "expandable_segments:False", "pinned_max_round_threshold_mb:128"


@pytest.fixture
def tuned(monkeypatch):
    """Gives the last settings that were accepted."""

    def tuned(env=None, offload="none", unknown="nonsense", fault=None, hip=None, kernel="6.1.0", device="cuda"):
        accepted = [None]

        def apply(settings):
            if unknown not in settings:
                accepted.append(settings)
            return unknown not in settings

        def allocate(*shape, device):
            assert accepted[-1] == ON
            if fault:
                raise RuntimeError(fault)
            return torch.ones(shape)

        config = compose(None, ["strategy=zero3", f"offload={offload}"])
        for name in (OLD, NEW):
            monkeypatch.delenv(name, raising=False)
        for name, value in (env or {}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(allocator, "try_allocator_settings", apply)
        monkeypatch.setattr(torch, "zeros", allocate)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(platform, "release", lambda: kernel)
        allocator.tune_allocator(config, torch.device(device))
        return accepted[-1]

    return tuned


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        ({}, ON),
        ({"device": "cpu"}, None),
        ({"offload": "cpu"}, f"{PINNED},{ON}"),
        ({"offload": "cpu", "unknown": "pinned_max"}, ON),
        ({"offload": "cpu", "env": {NEW: "pinned_max_round_threshold_mb:4"}}, f"{ON},pinned_max_round_threshold_mb:4"),
        ({"env": {OLD: "roundup_power2_divisions: [64:8, >:1]"}}, f"{ON},roundup_power2_divisions:[64:8,>:1]"),
        ({"env": {OLD: "max_split_size_mb:64", NEW: f"{OFF},max_split_size_mb:32"}}, f"{OFF},max_split_size_mb:64"),
        ({"env": {NEW: "backend:cudaMallocAsync"}}, ""),
        ({"hip": "7.0"}, ""),
        ({"hip": "7.0", "env": {"PYTORCH_HIP_ALLOC_CONF": ON}}, ON),
        ({"kernel": "5.15.146.1-microsoft-standard-WSL2"}, ""),
        ({"fault": "CUDA driver error: operation not supported"}, OFF),
    ],
)
def test_our_defaults_give_way_to_the_user_and_the_platform(tuned, given, settings):
    assert tuned(**given) == settings


def test_what_is_left_out_is_said(tuned, caplog):
    tuned(offload="cpu", unknown="pinned_max", fault="CUDA driver error: operation not supported")
    assert "twice the planned host memory" in caplog.text
    assert "Expandable segments do not work on this GPU (CUDA driver error: operation not supported)" in caplog.text


def test_a_full_device_and_a_wrong_key_are_errors(tuned):
    with pytest.raises(RuntimeError, match="out of memory"):
        tuned(fault="CUDA error: out of memory")
    with pytest.raises(UserError, match=f"{NEW}=nonsense:1"):
        tuned(env={NEW: "nonsense:1"})


def test_torch_takes_settings_while_it_runs():
    assert try_allocator_settings(f"{ON},roundup_power2_divisions:[64:8,>:1]")
    assert try_allocator_settings(OFF)
    assert not try_allocator_settings("expandable_segments:perhaps")
    if torch.version.cuda:  # a CPU build passes over keys that may be a device's
        assert not try_allocator_settings("nonsense:1")


@pytest.mark.gpu
def test_segments_expand_on_the_gpu():
    try:
        allocator.tune_allocator(compose(None, []), torch.device("cuda"))
        held = torch.empty(2**28, device="cuda")
        segments = [each for each in torch.cuda.memory_snapshot() if each["total_size"] >= held.nbytes]
        assert any(each["is_expandable"] for each in segments)
    finally:
        try_allocator_settings(OFF)
