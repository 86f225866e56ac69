"""Kernels, and bytes to and from a GPU's memory, for one uncompiled layer of Llama 3.1 8B at 4,096 tokens in bf16.

    python -m benchmarks.traffic

It needs no GPU: the tensors are fake, with a size and no values. Each operator counts as one kernel that reads its
inputs and writes its outputs once. It exits 1 if LoRA's traffic outside large products and attention is over 9 GB.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.synthetic import blueprint_of_shape, preset_shape
from shardwise.config import compose
from shardwise.data.packing import micro_batch
from shardwise.data.store import TokenSequence
from shardwise.model.batch import Batch
from shardwise.model.build import meta_model

TOKENS, MOST_LORA_GB = 4096, 9
FUSED = {"fused_norm", "fused_adapter"}


@torch.library.custom_op("benchmarks::rms_norm", mutates_args=())
def _norm(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    raise NotImplementedError("only for fake tensors")


@torch.library.custom_op("benchmarks::rms_norm_backward", mutates_args=())
def _norm_backward(grad: Tensor, hidden: Tensor, weight: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    raise NotImplementedError("only for fake tensors")


_norm.register_fake(lambda x, _: (torch.empty_like(x), x.new_empty(x.shape[:-1], dtype=torch.float32)))
_norm_backward.register_fake(lambda _, x, weight, __: (torch.empty_like(x), torch.empty_like(weight)))
_norm.register_autograd(
    lambda ctx, grad, _: _norm_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output[1]),
)


@contextmanager
def as_on_cuda():
    """Autograd refuses fake CUDA tensors without a GPU, so they are the CPU's, and this is the one difference.

    torch takes `rms_norm` apart there. The stand-in has the operands of CUDA's `_fused_rms_norm` and its backward.
    """
    with patch("shardwise.model.norm.rms_norm", lambda hidden, _, weight, __: _norm(hidden, weight)[0]):
        yield


class Traffic(TorchDispatchMode):
    def __init__(self, adapter_rank):
        super().__init__()
        self.adapter_rank, self.kernels, self.bytes = adapter_rank, 0, Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.__name__.partition(".")[0]
        if operator.is_view or operator.namespace == "prim" or name in ("_unsafe_view", "empty_like"):
            return result
        tensors = [tensor for tensor in tree_leaves((args, result)) if isinstance(tensor, Tensor)]
        self.kernels += 1
        if name == "addmm":  # CUDA copies the addend to the result, which the product then reads
            self.kernels, tensors = self.kernels + 1, [*tensors, result, result]
        is_large = name in ("mm", "addmm") and all(self.adapter_rank not in tensor.shape for tensor in tensors)
        if not is_large and "attn" not in name:
            self.bytes[name] += sum(map(_bytes, tensors))
        return result


def _bytes(tensor):
    return (
        np.prod([size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]) * tensor.itemsize
    )


def count(method, fast_paths):
    """Forward and backward, with weights in bf16 as a sharded engine gathers them."""
    settings = f"method={method} strategy=ddp cluster.devices=1 compute.precision=pure_bf16 compute.compile=false"
    config = compose(None, [*settings.split(), "compute.micro_tokens=4096", "compute.gradient_checkpointing=none"])
    shape = preset_shape("llama3_8b") | {"num_hidden_layers": 1}
    model = meta_model(blueprint_of_shape(config, shape, {"flash_attention", *fast_paths}))
    row, (layer,) = np.arange(TOKENS, dtype=np.int32), model.part("layers")
    batch = Batch(micro_batch([TokenSequence(row, row)], share=False), torch.device("cpu"))
    with FakeTensorMode(allow_non_fake_inputs=True), as_on_cuda():
        give_fake_memory(layer)
        hidden = torch.empty(1, TOKENS, model.config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        rotation, upstream = model.part("decoder").rotary_emb(hidden, batch.positions), torch.empty_like(hidden)
        with Traffic(config.method.rank) as traffic:
            layer(hidden, position_embeddings=rotation, batch=batch, kernel=model.kernel).backward(upstream)
    return traffic


def give_fake_memory(model):
    """`to_empty` swaps each parameter's contents, which a fake tensor does not allow."""
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(torch.empty_like(old, device="cpu"), old.requires_grad))


def main():
    print("| Method | Norms and adapters | Kernels | Other traffic, GB | Most of it |\n|---|---|--:|--:|---|")
    gigabytes = {}
    for method in ("lora", "full"):
        for label, fast_paths in (("stock", ()), ("fused", FUSED)):
            traffic = count(method, fast_paths)
            gigabytes[method, label] = total = traffic.bytes.total() / 1e9
            most = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in traffic.bytes.most_common(4))
            print(f"| {method} | {label} | {traffic.kernels} | {total:.1f} | {most} |")
    sys.exit(int(gigabytes["lora", "fused"] > MOST_LORA_GB))


if __name__ == "__main__":
    main()
