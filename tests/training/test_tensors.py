import pytest
import torch

from primus.training.tensors import clip_shards, total_norm


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_shards_gives_what_torch_gives(max_norm):
    ours, theirs = ([torch.nn.Parameter(torch.ones(size)) for size in (3, 5, 2)] for _ in range(2))
    for weight in (*ours[:2], *theirs[:2]):
        weight.grad = torch.arange(float(len(weight)))
    clip_shards(ours, max_norm, torch.nn.utils.clip_grad_norm_(theirs, max_norm))
    torch.testing.assert_close([each.grad for each in ours], [each.grad for each in theirs], rtol=0, atol=0)


def test_the_norm_of_an_embeddings_gradient_keeps_its_digits():
    gradient = torch.rand(49152, 576, generator=torch.Generator().manual_seed(0))
    assert total_norm([gradient]).item() == pytest.approx(gradient.double().norm().item(), rel=1e-6)
