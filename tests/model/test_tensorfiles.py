import hashlib
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from shardwise.checkpoint import huggingface, model_files
from shardwise.config import compose
from shardwise.model.tensorfiles import write_tensors
from tests.tiny import save_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_safetensors_library_reads_what_is_written(tmp_path, dtype):
    tensors, path = {"b": torch.randn(3, 5).T, "a": torch.randn(7)}, tmp_path / "file.safetensors"
    checksum = write_tensors(path, {name: tuple(t.shape) for name, t in tensors.items()}, dtype, tensors.values())
    assert checksum == hashlib.sha256(path.read_bytes()).hexdigest()
    torch.testing.assert_close(load_file(path), {name: t.to(dtype) for name, t in tensors.items()}, rtol=0, atol=0)


def test_a_tensor_of_the_wrong_shape_is_not_written(tmp_path):
    with pytest.raises(ValueError, match=r"has shape \(0,\)"):
        write_tensors(tmp_path / "file.safetensors", {"a": (2, 2)}, torch.float32, [torch.empty(0)])


def test_a_large_export_is_split_into_shards_that_transformers_loads(tmp_path, monkeypatch):
    base = save_model(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    skeleton = shutil.copytree(base, tmp_path / "skeleton", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(model_files, "SHARD_BYTES", 40_000)
    huggingface.write_export(compose(None, ["compute.precision=fp32"]), base, skeleton, tmp_path / "out")
    assert len(list((tmp_path / "out").glob("model-*-of-*.safetensors"))) > 2
    torch.testing.assert_close(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()), weights)
