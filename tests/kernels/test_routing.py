"""Routing by gathers against plain indexing, which autograd differentiates by itself."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from primus.kernels.routing import by_expert, combine, inverse, spread

COUNTS = torch.tensor([[2, 0, 1], [0, 0, 4], [3, 0, 0]])


@pytest.mark.parametrize(
    ("alignment", "places", "sizes"),
    [(1, [0, 1, 5, 6, 7, 8, 9, 2, 3, 4], [5, 0, 5]), (4, [0, 1, 12, 13, 14, 15, 16, 2, 3, 4], [8, 4, 8])],
)
def test_rows_from_several_ranks_are_grouped_by_expert_in_their_order(alignment, places, sizes):
    found = by_expert(COUNTS, 10, alignment)
    assert (found[0].tolist(), found[1].tolist()) == (places, sizes)
    assert found[2] >= sum(sizes)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator._opname)
        return operator(*args, **(kwargs or {}))


def test_spread_and_combine_have_the_gradients_of_indexing_with_no_scatter_and_ignore_the_padding():
    torch.manual_seed(0)
    tokens, scores = torch.randn(5, 8, requires_grad=True), torch.rand(5, 2, requires_grad=True)
    places, factors = torch.randperm(13)[:10].view(5, 2), torch.randn(13, 8)
    choices = inverse(places.flatten(), 13)
    expected = (tokens[:, None] * factors[places] * scores[..., None]).sum(1)
    with Operators() as operators:
        rows = spread(tokens, choices // 2, places)
        out = combine((rows * factors).masked_fill(choices[:, None] < 0, torch.nan), scores, choices, places)
        gradients = torch.autograd.grad(out.square().sum(), (tokens, scores))
    assert not rows[choices < 0].any()
    torch.testing.assert_close(
        (out, gradients), (expected, torch.autograd.grad(expected.square().sum(), (tokens, scores)))
    )
    assert "index_select" in operators.names
    assert not [name for name in operators.names if "scatter" in name or name.startswith(("index_put", "index_add"))]
