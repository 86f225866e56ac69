from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import register_flash_attention_impl

from benchmarks.planner_trace import LiveBytes
from shardwise.data.packing import in_order, micro_batch
from shardwise.data.store import TokenSequence
from shardwise.model import attention, cascade_attention
from shardwise.model.batch import Batch
from shardwise.model.compare import TOLERANCES
from shardwise.model.fast_paths import attention_fault

CPU = torch.device("cpu")


def flash_by_its_definition(align_bottom_right=True, window_offset=0):
    """What FlashAttention documents for its arguments, so that ours are checked without a GPU."""

    def varlen_attn(query, key, value, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=True):
        assert (cu_q.dtype, cu_k.dtype) == (torch.int32, torch.int32)
        assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        queries, keys, outputs = cu_q.diff().tolist(), cu_k.diff().tolist(), []
        for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
            back = torch.arange(len(q))[:, None] + align_bottom_right * (len(k) - len(q)) - torch.arange(len(k))
            left, right = window_size
            visible = (back >= -right) & ((back <= left + window_offset) | (left < 0))
            k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(~visible, -torch.inf) * scale
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
        return torch.cat(outputs)

    return varlen_attn


@pytest.mark.parametrize(
    ("behaviour", "agrees"), [({}, True), ({"align_bottom_right": False}, False), ({"window_offset": 1}, False)]
)
def test_the_start_up_check_tells_a_right_kernel_from_a_wrong_one(monkeypatch, behaviour, agrees):
    monkeypatch.setattr(attention, "varlen_attn", flash_by_its_definition(**behaviour))
    for dtype in (torch.float32, torch.bfloat16):
        fault = attention_fault(attention.flash_kernel, CPU, dtype, 16)
        assert fault is None if agrees else "differs" in fault


def test_flash_attention_3_is_checked_while_it_is_active_and_not_left_so(monkeypatch):
    right, wrong = flash_by_its_definition(), flash_by_its_definition(window_offset=1)

    def activate():
        attention.varlen_attn = wrong
        return SimpleNamespace(remove=lambda: setattr(attention, "varlen_attn", right))

    monkeypatch.setattr(attention, "varlen_attn", right)
    register_flash_attention_impl("wrong", register_fn=activate)
    assert "differs" in attention_fault(attention.flash_kernel, CPU, torch.float32, 16, "wrong")
    assert attention.varlen_attn is right
    if not find_spec("flash_attn_interface"):
        assert "flash_attn_interface" in attention_fault(attention.flash_kernel, CPU, torch.float32, 16, "FA3")


def test_the_real_flash_operator_accepts_our_arguments():
    rows = [np.array([1, 2, 3, ending, ending], np.int32) for ending in (4, 5)]
    packed = micro_batch([TokenSequence(row, row) for row in rows], share=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        query, key = (torch.empty(7, heads, 64, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2))
        output = attention.flash_kernel(query, key, key, Batch(packed, CPU), attention.Scoring(0.125, window=4))
        output.sum().backward()
    assert (output.shape, key.grad.shape) == (query.shape, key.shape)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 128])
def test_flash_attention_matches_plain_attention(monkeypatch, head_size):
    monkeypatch.setitem(TOLERANCES, torch.bfloat16, 0.02)
    assert attention_fault(attention.flash_kernel, torch.device("cuda"), torch.bfloat16, head_size) is None


def long_batch(length):
    rows = [np.array([*range(length // 4), *[ending] * length], np.int32) for ending in (900, 901)]
    return Batch(micro_batch([TokenSequence(row, row) for row in rows], share=True), CPU)


def inputs_for(batch, heads=4, key_heads=2):
    torch.manual_seed(0)
    shapes = [(len(batch.sizes), each, 8) for each in (heads, key_heads, key_heads)]
    return [torch.randn(shape, requires_grad=True) for shape in (*shapes, (4,))]


def by_definition(query, key, value, batch, scoring):
    outputs, repeats = [], query.shape[1] // key.shape[1]
    key, value = (each[batch.key_rows].repeat_interleave(repeats, 1) for each in (key, value))
    lengths = batch.query_lengths, batch.key_lengths, batch.key_lengths
    for q, k, v in zip(*map(torch.split, (query, key, value), lengths), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q, k) * scoring.scale
        scores = scoring.softcap * (scores / scoring.softcap).tanh() if scoring.softcap else scores
        back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        weights = scores.exp() * ((back >= 0) & (back < (scoring.window or len(k))))
        total = weights.sum(-1, keepdim=True) + (0 if scoring.sinks is None else scoring.sinks.exp()[:, None, None])
        outputs.append(torch.einsum("hqk,khd->qhd", weights / total, v))
    return torch.cat(outputs)


KINDS = pytest.mark.parametrize("kind", ["plain", "softcap", "sinks"])


def scoring_of(kind, window, sinks):
    return attention.Scoring(0.3, window)._replace(**{"softcap": {kind: 0.7}, "sinks": {kind: sinks}}.get(kind, {}))


@KINDS
@pytest.mark.parametrize("window", [None, 5, 23])
def test_attention_by_blocks_is_attention(monkeypatch, kind, window):
    monkeypatch.setattr(attention, "ATTENTION_BLOCK", 16)
    *inputs, sinks = tensors = inputs_for(batch := long_batch(40))

    def results(kernel):
        output = kernel(*inputs, batch, scoring_of(kind, window, sinks))
        return output, torch.autograd.grad(output.square().sum(), tensors, materialize_grads=True)

    torch.testing.assert_close(results(attention.plain_kernel), results(by_definition), rtol=1e-4, atol=1e-5)


@KINDS
@pytest.mark.parametrize("window", [None, 40])
def test_memory_grows_with_the_length_and_not_its_square(monkeypatch, kind, window):
    monkeypatch.setattr(attention, "ATTENTION_BLOCK", 32)

    def peak(length):
        *inputs, sinks = inputs_for(batch := long_batch(length))
        with LiveBytes(has_values=False) as live:
            live.next_part()
            attention.plain_kernel(*inputs, batch, scoring_of(kind, window, sinks)).sum().backward()
        return live.peaks[0]

    assert peak(1024) < 4.4 * peak(256)


@pytest.mark.parametrize("seed", range(20))
def test_the_cascade_is_attention_for_any_tree_of_prefixes(monkeypatch, seed):
    """Two kinds of token make sequences that branch at many depths, repeat each other, or end inside another."""
    monkeypatch.setattr(cascade_attention, "_SPAN_ROWS", 1)
    monkeypatch.setattr(cascade_attention, "_VECTOR_ROWS", 1 + seed % 2)
    random = np.random.default_rng(seed)
    rows = [np.array([7, *random.integers(2, size=random.integers(14))], np.int32) for _ in range(12)]
    batch = Batch(micro_batch(in_order([TokenSequence(row, row) for row in rows]), share=True), CPU)
    inputs = inputs_for(batch, heads=6, key_heads=[1, 2, 3, 6][seed % 4])[:3]

    def results(kernel):
        output = kernel(*inputs, batch, attention.Scoring(0.3))
        return output, torch.autograd.grad(output.square().sum(), inputs)

    torch.testing.assert_close(results(attention.cascade_kernel), results(by_definition), rtol=1e-4, atol=1e-5)


def test_the_cascade_keeps_a_shared_prefixs_keys_once():
    query, key, value, _ = inputs_for(batch := long_batch(40))
    saved = attention.cascade_kernel(query, key, value, batch, attention.Scoring(0.3)).grad_fn.saved_tensors
    assert max(map(len, saved)) == len(key) < sum(batch.key_lengths)


def test_the_largest_block_goes_first(monkeypatch):
    """Growing blocks cannot reuse freed memory, so a process would grow with the square though its tensors do not."""
    monkeypatch.setattr(attention, "ATTENTION_BLOCK", 16)
    keys = []
    monkeypatch.setattr(attention, "_attend", lambda query, key, *_: keys.append(len(key)) or query)
    attention._each_sequence(*torch.zeros(3, 64, 2, 8), [64], [64], attention.Scoring(1, softcap=1))
    assert keys == [64, 48, 32, 16]


def test_the_kernel_is_chosen_for_each_call(monkeypatch):
    monkeypatch.setattr(attention, "flash_kernel", lambda *_: "flash")
    monkeypatch.setattr(attention, "plain_kernel", lambda *_: "plain")

    def chosen(size=256, **scoring):
        return attention.kernel_of({"flash_attention"})(
            torch.empty(1, 1, size), None, None, None, attention.Scoring(1, **scoring)
        )

    assert [chosen(), chosen(window=4)] == ["flash"] * 2
    assert [chosen(512), chosen(softcap=50.0), chosen(sinks=torch.ones(1)), chosen(dropout=0.1)] == ["plain"] * 4
