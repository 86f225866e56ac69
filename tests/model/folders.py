"""Model folders stored in every way that is read, and run folders made without a launch."""

import json
import math

import torch
from safetensors.torch import load_file, save_file

from shardwise.checkpoint.format import FileEntry, Manifest, commit
from shardwise.commands.base_model import write_skeleton
from shardwise.config import compose
from shardwise.data.prepare import prepare
from shardwise.model.build import meta_model
from shardwise.model.tensorfiles import write_tensors
from shardwise.run.folder import RunFolder
from shardwise.run.state import RunState
from shardwise.stored import hub
from tests.data.toys import chat, make_tokenizer
from tests.tiny import blueprint_of, save_model, save_rows, weights_of, write_state

CONVERSATION = chat("What is the capital of France?", "Paris is the capital.  12")
FP8_GROUPS = {"group_0": {"weights": {"type": "float", "num_bits": 8}}}
FP8_FORMS = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [24, 12]}, "_scale_inv"),  # neither divides a weight
    "tensor": ({"quant_method": "compressed-tensors", "config_groups": FP8_GROUPS}, "_scale"),
    "rows": ({"quant_method": "fbgemm_fp8"}, "_scale"),
}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def _linear_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if "_proj.weight" in name or ".experts." in name}


def store_as_fp8(folder, form):
    """Returns what the quantised tensors stand for."""
    (settings, suffix), stored, values = FP8_FORMS[form], {}, {}
    for name, weight in _linear_weights(folder).items():
        rows, columns = weight.shape
        block = {"blocks": (24, 12), "tensor": (rows, columns), "rows": (1, columns)}[form]
        scales = (1 + torch.rand(math.ceil(rows / block[0]), math.ceil(columns / block[1]))) / 1000
        spread = torch.kron(scales, torch.ones(block))[:rows, :columns]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[name + suffix] = scales.squeeze() if form == "tensor" else scales
        stored[name.replace(".weight", ".input_scale")] = torch.tensor(0.5)
        values[name] = stored[name].float() * spread
    edit_tensors(folder, stored)
    edit_json(folder / "config.json", quantization_config=settings)
    return values


def store_in_four_bits(folder, skipped="layers.1.self_attn", **options):
    """Returns what the quantised tensors stand for."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    stored, values = {}, {}
    for name, weight in _linear_weights(folder).items():
        if skipped not in name:
            stored[name], state = quantize_4bit(weight, **{"quant_type": "nf4", "blocksize": 64} | options)
            stored |= {f"{name}.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
            state.shape = (1, weight.numel())  # the AVX-512 kernel is wrong where a block spans two rows
            values[name] = dequantize_4bit(stored[name], state).view_as(weight)
    edit_tensors(folder, stored)
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    return values


def save_chat_model(folder, model_type="llama", **changes):
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    return save_model(folder, model_type, vocab_size=len(tokenizer), **changes)


def run_config(base, *settings):
    data = save_rows(base.parent / "data.jsonl", [{"messages": CONVERSATION}])
    fixed = [f"model={base}", f"data.path={data}", "data.max_length=256", f"run.dir={base.parent / 'run'}"]
    return compose(None, [*fixed, "hardware=cpu", "compute.precision=fp32", *settings])


def stopped_run(base, *settings, change=0.02):
    """At its last step, 2, with no `model/` yet. Each trained value has moved by about `change`."""
    config = run_config(base, *settings)
    folder = RunFolder.of(config)
    folder.path.mkdir()
    folder.config_file.write_text(config.to_yaml())
    inputs, fingerprints = {"weights": str(base)}, {"model": hub.weights_fingerprint(base)}
    write_state(folder, RunState(state="stopped", step=2, total_steps=2, inputs=inputs, fingerprints=fingerprints))
    write_skeleton(config, prepare(config), folder.skeleton)
    save_checkpoint(folder, 2, trained_values(config, base, change))
    return folder


def trained_values(config, base, change=0.02):
    torch.manual_seed(0)
    parameters = meta_model(
        blueprint_of(base, f"method={config.method.name}", f"method.rank={config.method.rank}")
    ).stock_parameters()
    shapes, weights = {n: tuple(p.shape) for n, p in parameters.items() if p.requires_grad}, weights_of(base)
    return {name: weights.get(name, shape) + change * torch.randn(shape) for name, shape in shapes.items()}


def save_checkpoint(folder, step, values):
    """Removes the earlier ones."""
    path = folder.checkpoints / ".staging" / "weights-00000.safetensors"
    path.parent.mkdir(parents=True)
    shapes = {name: tuple(tensor.shape) for name, tensor in values.items()}
    entry = FileEntry(sha256=write_tensors(path, shapes, torch.float32, values.values()), bytes=path.stat().st_size)
    commit(path.parent, Manifest(step=step, dtype="float32", tensors=shapes, files={path.name: entry}), keep=1)
