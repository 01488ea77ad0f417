"""Attention within packed documents, against SDPA under a dense mask."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from primus.kernels import packed_attention
from primus.kernels.comparison import TOLERANCES, forward_and_backward, relative_error
from primus.kernels.packed_attention import example_positions, packed_kernel
from primus.training.activation_checkpointing import keeping

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
HEADS = {"grouped": [(4, 32), (2, 32), (2, 32)], "latent": [(2, 48), (2, 48), (2, 32)]}


def inputs(device, heads="grouped"):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return [torch.randn(2, 300, *each, device=device, dtype=dtype) for each in HEADS[heads]]


def with_a_dense_mask(positions):
    documents = (positions == 0).cumsum(1)
    visible = (documents[:, :, None] == documents[:, None]).tril()[:, None]
    return lambda *qkv: scaled_dot_product_attention(
        *(each.transpose(1, 2).float() for each in qkv), visible, enable_gqa=True
    ).transpose(1, 2)


def assert_alike(compute, positions, qkv):
    expected = forward_and_backward(lambda *heads: with_a_dense_mask(positions)(*heads).to(qkv[0].dtype), qkv)
    assert max(map(relative_error, forward_and_backward(compute, qkv), expected)) < TOLERANCES[qkv[0].dtype]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("name", ["varlen", "sdpa"])
def test_a_packed_kernel_has_the_output_and_gradients_of_attention_under_a_mask(name, heads, device):
    positions = example_positions(2, 300, torch.device(device))
    positions[1] = torch.tensor([0, 0, *range(298)])
    assert_alike(lambda *qkv: packed_kernel(name)(*qkv, positions), positions, inputs(device, heads))


@pytest.mark.parametrize("device", DEVICES)
def test_one_checkpointed_graph_serves_any_number_of_documents(device):
    graphs = []

    def count(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    @torch.compile(backend=count, fullgraph=True)
    def block(q, k, v, positions):
        return checkpoint(packed_kernel("varlen"), q, k, v, positions, use_reentrant=False, **keeping(lambda _: False))

    for length in (300, 7, 64):
        positions = (torch.arange(300, device=device) % length).repeat(2, 1)
        assert_alike(lambda *qkv, positions=positions: block(*qkv, positions), positions, inputs(device))
    assert len(graphs) == 1


def scores_by_document(q, k, offsets, scale):
    """Yields each document's number, its rows, and its causal scores as `[heads, queries, keys]`."""
    for number, rows in enumerate(itertools.starmap(slice, itertools.pairwise(offsets.tolist()))):
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), k[rows].float()) * scale
        yield number, rows, scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf)


def forward_before_aotriton_0_12(q, k, v, offsets, _, longest, *__, scale):
    """Returns its log-sum-exp as `[documents, heads, longest]`, with nothing written past a document's end."""
    out, lse = torch.empty_like(q), torch.full((len(offsets) - 1, q.shape[1], longest), torch.nan, device=q.device)
    for number, rows, scores in scores_by_document(q, k, offsets, scale):
        out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[rows].float())
        lse[number, :, : scores.shape[1]] = scores.logsumexp(-1)
    return out, lse


def backward_before_aotriton_0_12(grad_out, q, k, v, out, lse, offsets, _, longest, *__, scale):
    lse = lse.view(len(offsets) - 1, q.shape[1], longest)
    grad_q, grad_k, grad_v = (torch.empty_like(each) for each in (q, k, v))
    for number, rows, scores in scores_by_document(q, k, offsets, scale):
        weights, upstream = (scores - lse[number, :, : scores.shape[1], None]).exp(), grad_out[rows].float()
        mean = (upstream * out[rows]).sum(-1).T[..., None]
        grad_scores = weights * (torch.einsum("qhd,khd->hqk", upstream, v[rows].float()) - mean) * scale
        grad_q[rows] = torch.einsum("hqk,khd->qhd", grad_scores, k[rows].float())
        grad_k[rows] = torch.einsum("hqk,qhd->khd", grad_scores, q[rows].float())
        grad_v[rows] = torch.einsum("hqk,qhd->khd", weights, upstream)
    return grad_q, grad_k, grad_v


@pytest.mark.gpu
def test_varlen_takes_the_padded_log_sum_exp_of_older_rocm_builds(monkeypatch):
    older = SimpleNamespace(
        _flash_attention_forward=forward_before_aotriton_0_12, _flash_attention_backward=backward_before_aotriton_0_12
    )
    monkeypatch.setattr(packed_attention, "_aten", older)
    positions = torch.cat([torch.arange(length, device="cuda") for length in (120, 1, 179, 300)]).view(2, 300)
    assert_alike(lambda *qkv: packed_kernel("varlen")(*qkv, positions), positions, inputs("cuda", "latent"))
