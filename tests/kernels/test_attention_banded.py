"""Windows, chunks, documents, sinks and caps on every kernel, against a softmax over all the scores."""

import functools
import importlib

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils.checkpoint import checkpoint

from primus.kernels import attention_masked
from primus.kernels.attention import causal_kernel
from primus.kernels.attention_band import Band, announce
from primus.kernels.catalog import is_installed
from primus.kernels.comparison import TOLERANCES, forward_and_backward, relative_error
from primus.training.activation_checkpointing import keeping
from tests.support.softgpu.counts import take_counts

pytestmark = pytest.mark.filterwarnings("error:kernels.attention")  # the warning that a library runs twice
TOKENS, SCALE = 150, 0.3
PACKED = [[1, 100, 49], [150]]
CASES = {
    "a window": {"window": 20},
    "a window, packed": {"window": 20, "lengths": PACKED},
    "chunks": {"chunk": 50},
    "chunks, packed": {"chunk": 32, "lengths": PACKED},
    "sinks": {"has_sinks": True},
    "sinks and a window, packed, with narrow values": {"has_sinks": True, "window": 7, "lengths": PACKED, "value": 8},
    "packed, with wide values": {"lengths": PACKED, "value": 36},
}
CAPPED = {
    "a cap": {"cap": 2.0},
    "everything": {"cap": 2.0, "has_sinks": True, "window": 40, "lengths": PACKED, "value": 8},
}


def positions_of(lengths, device):
    on_host = np.array([[place for length in sample for place in range(length)] for sample in lengths])
    announce(positions := torch.from_numpy(on_host).to(device), on_host)
    return positions


def visible(lengths, window=0, chunk=0):
    """Returns who sees whom, from the definitions, one document at a time."""

    def alone(length):
        query, key = torch.arange(length)[:, None], torch.arange(length)
        sees = (key <= query) & (key > query - (window or length))
        return sees & (key // (chunk or length) == query // (chunk or length))

    return torch.stack([torch.block_diag(*map(alone, sample)) for sample in lengths])[:, None]


def by_definition(sees, cap, q, k, v, sinks=None):
    k, v = (each.repeat_interleave(2, 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * SCALE
    powers = (cap * torch.tanh(scores / cap) if cap else scores).exp() * sees
    total = powers.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", powers / total, v)


def inputs_of(device, has_sinks=False, value=16, tokens=TOKENS):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    shapes = [(2, tokens, 4, 16), (2, tokens, 2, 16), (2, tokens, 2, value), *[(4,)] * has_sinks]
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def error_of(attend, device, *, lengths=None, window=0, chunk=0, cap=0.0, **sizes):
    """Returns the largest error among the output and the gradients."""
    inputs, band = inputs_of(device, **sizes), Band(lengths and positions_of(lengths, device), window, chunk)
    found = forward_and_backward(lambda q, k, v, sinks=None: attend(q, k, v, band, SCALE, sinks, cap), inputs)
    truth = functools.partial(by_definition, visible(lengths or [[TOKENS]] * 2, window, chunk).to(device), cap)
    expected = forward_and_backward(lambda *all: truth(*(each.float() for each in all)).to(all[0].dtype), inputs)
    return torch.tensor(list(map(relative_error, found, expected))).max() / TOLERANCES[inputs[0].dtype]


@pytest.mark.parametrize("name", ["sdpa", "blockwise", "flash", "aiter", "turbo"])
def test_a_kernel_has_the_output_and_gradients_of_the_definition(name, device):
    if not is_installed(name):
        pytest.skip(f"needs {name}")
    for case, options in (CASES | (CAPPED if name in ("sdpa", "blockwise") else {})).items():
        assert error_of(causal_kernel(name), device, **options) < 1, case


@pytest.mark.parametrize("keeps", ["permuted views", "tokens first", "a copy"])
def test_sinks_hold_whatever_a_library_keeps_for_its_backward_pass(keeps, stand_ins, monkeypatch, recwarn):
    monkeypatch.setattr(importlib.import_module("stand_in_attention"), "keeps", keeps)
    for lengths in (None, PACKED):
        assert error_of(causal_kernel("turbo"), "cpu", has_sinks=True, window=9, lengths=lengths) < 1
    assert any("runs twice" in str(each.message) for each in recwarn) == (keeps == "a copy")


def test_a_mask_that_is_a_tensor_gives_the_same_a_few_queries_at_a_time(monkeypatch):
    def attend(q, k, v, band, scale, sinks, cap):
        heads, mask = (each.transpose(1, 2) for each in (q, k, v)), band.written_out(2, TOKENS, q.device)
        return attention_masked.masked_attention(*heads, mask, scale, sinks.view(-1, 1, 1), cap).transpose(1, 2)

    monkeypatch.setattr(attention_masked, "_MOST_SCORES", 2 * 4 * TOKENS * 64)
    assert error_of(attend, "cpu", **CAPPED["everything"], chunk=60) < 1


def test_one_checkpointed_graph_serves_any_documents_and_keeps_the_kernels_output(device):
    graphs, kernel = [], causal_kernel("varlen")

    def note(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    @torch.compile(backend=aot_autograd(fw_compiler=note), fullgraph=True)
    def block(*arguments):
        return checkpoint(kernel, *arguments, use_reentrant=False, **keeping(lambda _: False))

    for lengths in (PACKED, [[3] * 50] * 2, [[150]] * 2):
        assert error_of(block, device, has_sinks=True, window=20, lengths=lengths) < 1
    assert [each.count("primus.banded_attention.default") for each in graphs] == [1, 0]


@pytest.mark.gpu
@pytest.mark.software_only
@pytest.mark.parametrize("name", ["varlen", "aiter"])
def test_work_follows_the_window_and_memory_the_length_with_no_host_wait(name, stand_ins):
    def counted(tokens, window):
        inputs = inputs_of("cuda", has_sinks=True, tokens=tokens)
        band = Band(positions_of([[tokens], [1, tokens - 1]], "cuda"), window)
        take_counts()
        forward_and_backward(lambda q, k, v, sinks: causal_kernel(name)(q, k, v, band, None, sinks, 0.0), inputs)
        counts = take_counts()
        assert not counts.waits
        # Two GEMMs forward and five backward, for two samples of four heads of 16.
        assert counts.total("attention").flops == pytest.approx(7 * 2 * 2 * 4 * 16 * tokens * window, rel=0.07)
        return counts.peak_bytes

    assert counted(512, 16) < 2.1 * counted(256, 32)


@pytest.mark.gpu
@pytest.mark.software_only
@pytest.mark.one_card
@pytest.mark.parametrize("compiles", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_flex_attention_is_right_runs_once_under_a_policy_and_skips_squares(compiles):
    kernel, options = causal_kernel("flex"), keeping(lambda _: False)

    def block(*arguments):
        return checkpoint(kernel, *arguments, use_reentrant=False, **options)

    torch.compiler.reset()
    attend = torch.compile(block, fullgraph=True) if compiles else block
    assert error_of(attend, "cuda", **CAPPED["everything"]) < 1
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths, squares in (([[128, 22]] * 2, 2), ([[150]] * 2, 3)):
            take_counts()
            assert error_of(attend, "cuda", **CAPPED["everything"] | {"lengths": lengths}) < 1
            # Each of the two rows of squares has 128 keys for each square, and the values are widened to 16.
            assert take_counts().work["attention flex"] == (1, 0, 2 * (2 * 4 * TOKENS) * (128 * squares / 2) * 32)
    if not compiles:  # the start-up check has another cap than the run
        assert error_of(attend, "cuda", **CAPPED["everything"] | {"cap": 3.0}) < 1
        assert "attention flex" in take_counts().work


@pytest.mark.gpu
@pytest.mark.software_only
@pytest.mark.one_card
@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [128, 256])
def test_flex_attention_spills_no_registers_at_gemma_2s_heads(size):
    inputs = [torch.randn(1, 256, heads, size, device="cuda", dtype=torch.bfloat16) for heads in (2, 1, 1)]
    torch.compiler.reset()
    take_counts()
    forward_and_backward(lambda *qkv: causal_kernel("flex")(*qkv, Band(window=128), None, None, 50.0), inputs)
    assert set(take_counts().spills.values()) == {0}
