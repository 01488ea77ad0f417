"""Wan's VAE and text encoder, loaded only when there is something to encode."""

import functools
import gc
from pathlib import Path
from typing import Any

import primus.backends.diffusion.patches  # noqa: F401

import torch
from diffusers import AutoencoderKLWan

from primus.config.schema import RunConfig
from primus.data.video.cache import Floats
from primus.data.video.frames import Frames
from primus.data.video.shapes import TEXT_TOKENS
from primus.weights.source import named_encoders


def encoders_folder(config: RunConfig) -> Path:
    """A diffusers pipeline's folder, of which the transformers may be missing."""
    if folder := named_encoders(config):
        return folder
    from primus.backends.diffusion.tiny import tiny_encoders

    return tiny_encoders(config)


def load_vae(folder: Path, device: torch.device) -> Any:
    return AutoencoderKLWan.from_pretrained(folder / "vae").to(device).eval()


class WanEncoders:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device = folder, device

    @torch.no_grad()
    def text(self, caption: str) -> Floats:
        """As the pipeline embeds a prompt, without the zeros that it pads with."""
        (rows,), _ = self._text_pipeline.encode_prompt(
            caption, do_classifier_free_guidance=False, max_sequence_length=TEXT_TOKENS, device=self._device
        )
        return rows[: int(rows.any(1).nonzero().max()) + 1].float().cpu().numpy()

    @torch.no_grad()
    def latents(self, frames: Frames) -> Floats:
        pixels = torch.tensor(frames, device=self._device).permute(3, 0, 1, 2) / 127.5 - 1
        (latents,) = self._vae.encode(pixels[None]).latent_dist.mode().cpu()
        mean, std = (torch.tensor(self._vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
        return ((latents - mean) / std).numpy()

    def unload(self) -> None:
        if [vars(self).pop(name) for name in ("_vae", "_text_pipeline") if name in vars(self)]:
            gc.collect()
            torch.cuda.empty_cache()

    @functools.cached_property
    def _vae(self) -> Any:
        return load_vae(self._folder, self._device)

    @functools.cached_property
    def _text_pipeline(self) -> Any:
        from diffusers import WanPipeline
        from transformers import AutoTokenizer, UMT5EncoderModel

        dtype = torch.float32 if self._device.type == "cpu" else torch.bfloat16
        encoder = UMT5EncoderModel.from_pretrained(self._folder / "text_encoder", dtype=dtype).to(self._device)
        return WanPipeline(AutoTokenizer.from_pretrained(self._folder / "tokenizer"), encoder, None, None)
