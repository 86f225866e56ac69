"""Sharding shows in what the operating system measures, loading included."""

import pytest

from tests.runs.project import steps_of
from tests.tiny import save_model


@pytest.mark.slow
def test_sharded_ranks_hold_far_less_than_replicas(project, tmp_path):
    # 370 MB of weights, in layers small enough that one gathered layer is not most of it.
    shape = {"hidden_size": 768, "intermediate_size": 2048, "head_dim": 192, "num_hidden_layers": 14}
    settings = [f"model={save_model(tmp_path / 'model', **shape)}", "cluster.devices=3", "run.stop_after=2"]
    lines = {}
    for strategy in ("ddp", "zero3", "fsdp_full_shard"):
        project.train(tmp_path / strategy, f"strategy={strategy}", "train.batch_size=3", *settings, cold=True)
        lines[strategy] = steps_of(tmp_path / strategy)[-1]
    for strategy in ("zero3", "fsdp_full_shard"):
        assert lines[strategy]["peak_memory_gib"] < 0.7 * lines["ddp"]["peak_memory_gib"], lines
        assert lines[strategy]["loss"] == pytest.approx(lines["ddp"]["loss"], abs=1e-4)
