"""Wan's attention to a trimmed prompt: it owes nothing to a kernel's bias, and the start-up checks cover it."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from primus.backends.diffusion.adapter import adapter_for
from primus.backends.diffusion.fast_paths import compiled_blocks
from primus.backends.diffusion.model import on_meta
from primus.backends.diffusion.wan.attention import Processor
from primus.kernels.attention import attention_kernel
from primus.kernels.attention_benchmark import AttentionShape
from tests.support.configs import resolved

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


class BiasScaledInBf16(TorchFunctionMode):
    """AOTriton 0.13 multiplies a bias by log2(e) in BF16, before it adds it to the scores."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is scaled_dot_product_attention and (bias := kwargs.get("attn_mask")) is not None:
            kwargs["attn_mask"] = (bias.bfloat16() * math.log2(math.e)).to(bias.dtype) * math.log(2)
        return function(*args, **kwargs)


def tiny_model():
    torch.manual_seed(0)
    meta = on_meta(adapter_for(resolved("model=wan2.1_tiny")))
    return type(meta).from_config(meta.config)


@pytest.mark.parametrize("rows", [16, 48, 496])
def test_the_padding_has_its_whole_weight_whatever_a_kernel_does_with_a_bias(rows):
    layer = tiny_model().blocks[0].attn2
    hidden, text = torch.randn(2, 24, layer.to_q.in_features), torch.randn(2, 512, layer.to_k.in_features)
    text[:, 14:] = text[:, 14:15]
    stock = layer(hidden, text, None, None)
    layer.set_processor(Processor(attention_kernel("sdpa"), None))
    with BiasScaledInBf16():
        torch.testing.assert_close(layer(hidden, text[:, :rows], None, None), stock, rtol=1e-5, atol=1e-6)


def test_the_kernels_are_benchmarked_at_the_shapes_that_the_model_gives_them():
    config, model, called = resolved("model=wan2.1_tiny"), tiny_model(), []

    def note(q, k, v, *, causal):
        called.append(AttentionShape(q.shape[2], k.shape[2], k.shape[3], v.shape[3], q.shape[1], k.shape[1]))
        return q

    model.set_attn_processor(Processor(note, None))
    data, video = config.data, config.model.video
    latent = (data.frames + 3) // 4, data.height // video.vae_stride, data.width // video.vae_stride
    model(torch.randn(1, video.latent_channels, *latent), torch.ones(1), torch.randn(1, 16, video.text_dim))
    assert adapter_for(config).attention_shapes() == {shape: called.count(shape) for shape in called}


def test_under_ulysses_the_prompt_is_benchmarked_with_all_heads_and_a_ranks_own_tokens():
    config = resolved("model=wan2.1_t2v_1.3b hw=mi300x dry_run=true parallelism.cp=4")
    tokens = 21 * 30 * 52
    assert list(adapter_for(config).attention_shapes()) == [
        AttentionShape(3, 3, 128, 128, tokens, tokens),
        AttentionShape(12, 12, 128, 128, tokens / 4, 512),
    ]


def test_the_block_that_is_compiled_for_its_start_up_check_gets_a_trimmed_prompt():
    (path,) = compiled_blocks(adapter_for(resolved("model=wan2.1_tiny")), CPU)
    assert path.inputs[1].shape[1] < 512
