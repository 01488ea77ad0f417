import pytest
import torch

from primus.backends.tensors import clip_shards


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_shards_gives_what_torch_gives(max_norm):
    ours, theirs = ([torch.nn.Parameter(torch.ones(size)) for size in (3, 5, 2)] for _ in range(2))
    for weight in (*ours[:2], *theirs[:2]):
        weight.grad = torch.arange(float(len(weight)))
    clip_shards(ours, max_norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm))
    torch.testing.assert_close([each.grad for each in ours], [each.grad for each in theirs], rtol=0, atol=0)
