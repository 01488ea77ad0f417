"""The models' sizes and our attention, held against diffusers."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from primus.backends.diffusion.adapter import adapter_for
from primus.backends.diffusion.model import on_meta
from primus.backends.diffusion.wan.attention import Processor
from primus.families import parameters
from primus.families.wan import Wan
from primus.kernels.attention import attention_kernel
from tests.support.configs import resolved

pytestmark = pytest.mark.slow
PARAMETERS = {
    "wan2.1_t2v_1.3b": 1_418_996_800,
    "wan2.1_t2v_14b": 14_288_491_584,
    "wan2.2_t2v_a14b": 2 * 14_288_491_584,
    "wan2.2_ti2v_5b": 4_999_787_712,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_real_model_builds_with_the_published_number_of_parameters(name):
    config = resolved(f"model={name} hw=mi300x dry_run=true")
    experts = 2 if "a14b" in name else 1
    built = experts * sum(each.numel() for each in on_meta(adapter_for(config)).parameters())
    assert built == parameters(config.model) == PARAMETERS[name]


def test_the_flops_of_a_sample_are_three_times_those_that_pytorch_counts_in_a_forward_pass():
    config = resolved("model=wan2.1_t2v_1.3b hw=mi300x dry_run=true model.n_layers=2")
    model, latent = on_meta(adapter_for(config)), (1, 16, 21, 60, 104)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model(torch.empty(latent), torch.empty(1), torch.empty(1, 512, 4096))
    assert Wan().sample_flops(config, latent) == 3 * counter.get_total_flops()


def test_our_attention_on_a_trimmed_prompt_equals_diffusers_on_the_padded_one():
    torch.manual_seed(0)
    meta = on_meta(adapter_for(resolved("model=wan2.1_tiny")))
    model = type(meta).from_config(meta.config)
    latents, timestep, text = torch.randn(2, 8, 3, 4, 6), torch.tensor([873.0, 20.0]), torch.zeros(2, 512, 32)
    text[:, :9] = torch.randn(2, 9, 32)

    def output_and_gradients(rows):
        out = model(latents, timestep, text[:, :rows]).sample
        return out, torch.autograd.grad(out.square().mean(), list(model.parameters()))

    stock = output_and_gradients(512)
    model.set_attn_processor(Processor(attention_kernel("sdpa"), None))
    torch.testing.assert_close(output_and_gradients(16), stock)
