import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from primus.backends.recompute import keeping
from primus.kernels.packed_attention import example_positions, packed_kernel
from primus.kernels.trials import TOLERANCES, forward_and_backward, relative_error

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
    expected = forward_and_backward(lambda *own: with_a_dense_mask(positions)(*own).to(qkv[0].dtype), qkv)
    assert max(map(relative_error, forward_and_backward(compute, qkv), expected)) < TOLERANCES[qkv[0].dtype]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("name", ["varlen", "sdpa"])
def test_it_has_the_output_and_gradients_of_attention_under_a_mask(name, heads, device):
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
