"""Each fast kernel passes its check, and a wrong one does not."""

import numpy as np
import pytest
import torch
from bitsandbytes import functional as bitsandbytes
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise.data.packing import micro_batch
from shardwise.data.store import TokenSequence
from shardwise.engines.native import fill
from shardwise.model import cascade_attention, fast_paths, loss, norm, quantised, recompute
from shardwise.model.batch import Batch, take_rows
from shardwise.model.build import allocate, meta_model
from tests.tiny import blueprint_of, save_model, stored_weights, weights_of

CPU = torch.device("cpu")
ANYWHERE = {"fused_norm", "fused_adapter", "fused_dequantise", "fused_loss", "fused_optimizer"}
ON_CPU = ANYWHERE | {"cascade_attention"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


def faults(base, precision="bf16", device=CPU, method="qlora"):
    return fast_paths.find_faults(blueprint_of(base, f"method={method}", f"compute.precision={precision}"), device)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "pure_bf16", "fp16"])
def test_the_right_kernels_pass(base, precision):
    assert faults(base, precision) == dict.fromkeys(ON_CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "pure_bf16", "fp16"])
def test_the_gpus_kernels_pass(base, precision):
    device = torch.device("cuda")
    found = faults(base, precision, device) | faults(base, precision, device, "full")
    assert not any(found.values()), found
    assert found.keys() >= ANYWHERE | {"fused_head_gradient"} | ({"flash_attention"} if precision != "fp32" else set())


def with_half_the_gradient(right):
    def wrong(*args, **options):
        result = right(*args, **options)
        return result / 2 + result.detach() / 2

    return wrong


def raising(message):
    def fail(*args, **options):
        raise RuntimeError(message)

    return lambda right: fail


BREAKS = {
    "a prefix unseen": (
        "cascade_attention",
        cascade_attention,
        "spans_of",
        lambda right: lambda *lengths: [span._replace(end=span.stop) for span in right(*lengths)],
    ),
    "no epsilon": ("fused_norm", norm, "rms_norm", lambda right: lambda *args: right(*args[:3], 0)),
    "a norm's gradient": ("fused_norm", norm, "rms_norm", with_half_the_gradient),
    "not a number": ("fused_norm", norm, "rms_norm", lambda right: lambda *args: right(*args) * torch.nan),
    "no scale": ("fused_adapter", torch, "addmm", lambda right: lambda *args, alpha: right(*args)),
    "no target": ("fused_loss", loss, "softmax_in_place", lambda right: lambda x, at, f: right(x, at * 0 - 1, f)),
    "no sum": ("fused_loss", loss.LossHead, "add_product", lambda right: lambda head, _, *x: right(head, None, *x)),
    "no kernel": ("fused_dequantise", bitsandbytes, "dequantize_4bit", raising("no kernel image is available")),
    "no update": ("fused_optimizer", torch, "_fused_adamw_", lambda right: lambda *args, **options: None),
}


@pytest.mark.parametrize(("name", "owner", "attribute", "breaking"), BREAKS.values(), ids=BREAKS)
def test_a_wrong_kernel_is_found_and_no_other_is_blamed(base, monkeypatch, name, owner, attribute, breaking):
    monkeypatch.setattr(owner, attribute, breaking(getattr(owner, attribute)))
    assert [found for found, fault in faults(base).items() if fault] == [name]


def test_a_lack_of_memory_is_not_the_kernels_fault(base, monkeypatch):
    monkeypatch.setattr(norm, "rms_norm", raising("CUDA error: out of memory")(None))
    with pytest.raises(RuntimeError, match="out of memory"):
        faults(base)


def test_the_heads_gradient_is_added_inside_the_product():
    head = loss.LossHead(torch.nn.Parameter(torch.empty(1)), torch.float32, {"fused_loss", "fused_head_gradient"})
    left, right = torch.randn(5, 3), torch.randn(3, 4)
    total = head.add_product(None, left, right)
    assert head.add_product(total, left, right) is total
    torch.testing.assert_close(total, 2 * left @ right)
    left, right = (tensor.to("meta", torch.bfloat16) for tensor in (left, right))  # only CUDA has this kernel
    assert head.add_product(head.add_product(None, left, right), left, right).dtype == torch.float32


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op.__name__.partition(".")[0], args))
        return op(*args, **kwargs or {})


def test_a_shared_rows_gradients_are_summed_in_fp32():
    """The CPU's kernel does so anyway, and CUDA's does not."""
    rows, upstream = torch.zeros(2, 8, dtype=torch.bfloat16, requires_grad=True), torch.randn(300, 8).bfloat16()
    with Operators() as operators:
        take_rows(rows, torch.ones(300, dtype=torch.long)).backward(upstream)
    assert [args[0].dtype for name, args in operators.seen if "index_add" in name] == [torch.float32]
    torch.testing.assert_close(rows.grad, torch.stack([torch.zeros(8), upstream.float().sum(0)]).bfloat16())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_device_quantises_as_bitsandbytes_does_on_a_cpu(monkeypatch, device):
    monkeypatch.setattr(quantised, "_BLOCKS_AT_ONCE", 1000)
    weight = (0.02 * torch.randn(512, 1024, generator=torch.Generator().manual_seed(0))).bfloat16()
    weight[3] = 0
    codes, state = bitsandbytes.quantize_4bit(weight.float(), blocksize=64, quant_type="nf4")
    ours = quantised.quantise(weight, torch.device(device))
    assert ours.weight.device.type == device
    assert torch.equal(ours.weight.cpu().flatten(), codes.flatten())
    assert torch.equal(ours.scales.cpu().view(torch.float32).flatten(), state.absmax)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_fused_kernel_unpacks_a_matrix_of_any_width(device):
    generator = torch.Generator().manual_seed(0)
    for width in range(1, 200):
        blocks = quantised.quantise(torch.randn(5, width, generator=generator), torch.device(device))
        fast, plain = (quantised.dequantise(blocks, (5, width), torch.float32, fused=fused) for fused in (True, False))
        torch.testing.assert_close(fast, plain, rtol=1e-6, atol=0)


def test_a_rank_quantises_only_its_share(base):
    weights, name = stored_weights(base), "model.layers.0.mlp.up_proj.weight"
    with Operators() as operators:
        share = weights.blocks(name, range(7, 19))
    assert [args[0].shape for name, args in operators.seen if name == "bucketize"] == [(12, 64)]
    assert all(torch.equal(part, whole[7:19]) for part, whole in zip(share, weights.blocks(name), strict=True))


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_selective_checkpointing_repeats_three_projections_and_leaves_most_operators_alone(base, monkeypatch, method):
    def operators_of(mode):
        settings = f"method={method} method.rank=3 compute.precision=bf16 compute.gradient_checkpointing={mode}"
        blueprint = blueprint_of(base, *settings.split(), fast_paths=ON_CPU)
        model = meta_model(blueprint)
        recompute.enable_recomputation(model, blueprint)
        allocate(model, CPU, CPU)
        fill(model, weights_of(base))
        row = np.arange(21, dtype=np.int32)
        total = model.train()(Batch(micro_batch([TokenSequence(row, row)], share=False), CPU))
        with Operators() as operators:
            total.backward()
        return operators.seen

    def costly(seen):
        products = [args for name, args in seen if name == "quantised_product" or name == "mm"]
        large = [args for args in products if args[1].dtype == torch.uint8 or 3 not in args[0].shape + args[1].shape]
        return len(large), sum(name == "cascade_attention" for name, _ in seen)

    through_python, dispatch = [], recompute._Pass.__torch_dispatch__
    monkeypatch.setattr(recompute._Pass, "__torch_dispatch__", lambda *a: through_python.append(1) or dispatch(*a))
    none, selective, full = map(operators_of, ("none", "selective", "full"))
    (products, attention), layers = costly(none), 2
    assert costly(selective) == (products + 3 * layers, attention)
    assert costly(full) == (products + 7 * layers, attention + layers)
    assert 0 < len(through_python) / 2 < (len(full) - len(none)) / 3
