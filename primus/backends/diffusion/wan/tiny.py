"""A tiny random VAE and text encoder, for the models that download nothing. They keep clips and captions apart
well enough to train on, but the VAE cannot give a picture back.

Their weights come from numpy, whose numbers a new torch does not change, so an old run exports with the same.
"""

import zlib
from pathlib import Path
from typing import Any

import primus.backends.diffusion.patches  # noqa: F401

import numpy as np
import torch
from diffusers import AutoencoderKLWan, WanPipeline
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch import nn
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from primus.config.schema.model import Video

_SPECIAL = ("<pad>", "</s>")


def save_encoders(folder: Path, video: Video, vae: Any) -> None:
    """Writes a pipeline that has that VAE, a tiny random text encoder, and no transformer."""
    tokenizer = _byte_tokenizer()
    sizes = {"d_model": video.text_dim, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    encoder = _randomised(UMT5EncoderModel(UMT5Config(vocab_size=len(tokenizer), **sizes)))
    # The parts are saved one by one, since transformers' save_pretrained writes a model only on the first rank.
    WanPipeline(tokenizer, encoder, vae, None).save_config(folder)
    tokenizer.save_pretrained(folder / "tokenizer")
    vae.save_pretrained(folder / "vae")
    encoder.config.save_pretrained(folder / "text_encoder")
    weights = {name: weight.detach() for name, weight in encoder.named_parameters()}
    save_file(weights, folder / "text_encoder" / "model.safetensors", {"format": "pt"})


def small_vae(video: Video, width: int) -> Any:
    """Returns an untrained VAE, in the style of Wan 2.2's at a stride of 16, and of Wan 2.1's at 8."""
    newer = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
    return AutoencoderKLWan(
        base_dim=width,
        z_dim=video.latent_channels,
        dim_mult=[1, 1, 2, 2],
        num_res_blocks=1,
        scale_factor_spatial=video.vae_stride,
        **newer if video.vae_stride == 16 else {},
    )


@torch.no_grad()
def calibrate(vae: Any, clips: torch.Tensor) -> None:
    """Records each channel's mean and spread over `clips`, by which latents are normalised."""
    latents = vae.encode(clips).latent_dist.mode().transpose(0, 1).flatten(1)
    mean, std = ([float(f"{each:.3g}") for each in values] for values in (latents.mean(1), latents.std(1)))
    vae.register_to_config(latents_mean=mean, latents_std=std)


def random_vae(video: Video) -> Any:
    vae = _randomised(small_vae(video, 8))
    blocks = np.random.default_rng(0).random((16, 3, 5, 4, 4), np.float32) * 2 - 1
    calibrate(vae, torch.from_numpy(blocks.repeat(video.vae_stride // 2, 3).repeat(video.vae_stride // 2, 4)))
    return vae


@torch.no_grad()
def _randomised(module: Any) -> Any:
    embeddings = {each.weight for each in module.modules() if isinstance(each, nn.Embedding)}
    for name, weight in module.named_parameters():
        even = np.random.default_rng(zlib.crc32(name.encode())).random(tuple(weight.shape), np.float32) * 2 - 1
        if "norm" in name:
            weight.fill_(1)
        else:
            inputs = 1 if weight in embeddings else weight[0].numel() if weight.ndim > 1 else 100
            weight.copy_(torch.from_numpy(even) * (3 / inputs) ** 0.5)
    return module.eval()


def _byte_tokenizer() -> Any:
    vocabulary = {token: index for index, token in enumerate([*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>")
