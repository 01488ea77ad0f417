"""Wan's inference through diffusers' own pipelines: encoding clips and prompts, and generating videos."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import primus.backends.diffusion.patches  # noqa: F401

import torch
from diffusers import AutoencoderKLWan, WanImageToVideoPipeline, WanPipeline
from torch import Tensor
from transformers import AutoTokenizer, UMT5EncoderModel

from primus.backends.diffusion.adapter import Adapter, Conditioning
from primus.data.video.batch import LATENTS, TEXT
from primus.data.video.cache import Arrays
from primus.data.video.frames import Frames, fit, read_image, write_mp4
from primus.families.wan import TEXT_TOKENS


class WanEncoders:
    """The VAE and the text encoder, each loaded only when there is something for it to encode."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device = folder, device

    @torch.no_grad()
    def caption(self, caption: str) -> Arrays:
        """Embeds a caption as the pipeline does, and leaves out the zeros that it pads with."""
        (rows,), _ = self._text_pipeline.encode_prompt(
            caption, do_classifier_free_guidance=False, max_sequence_length=TEXT_TOKENS, device=self._device
        )
        return {TEXT: rows[: int(rows.any(1).nonzero().max()) + 1].float().cpu().numpy()}

    @torch.no_grad()
    def clip(self, frames: Frames) -> Arrays:
        pixels = torch.tensor(frames, device=self._device).permute(3, 0, 1, 2) / 127.5 - 1
        (latents,) = self._vae.encode(pixels[None]).latent_dist.mode().cpu()
        mean, std = (torch.tensor(self._vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
        return {LATENTS: ((latents - mean) / std).numpy()}

    @functools.cached_property
    def _vae(self) -> Any:
        return _load_vae(self._folder, self._device)

    @functools.cached_property
    def _text_pipeline(self) -> Any:
        dtype = torch.float32 if self._device.type == "cpu" else torch.bfloat16
        encoder = UMT5EncoderModel.from_pretrained(self._folder / "text_encoder", dtype=dtype).to(self._device)
        return WanPipeline(AutoTokenizer.from_pretrained(self._folder / "tokenizer"), encoder, None, None)


class WanSampler:
    """Generates a video from a prompt, and from `generate.image` if the run has one."""

    suffix = ".mp4"

    def __init__(self, adapter: Adapter, transformers: Mapping[str, Any], encoders: Path, device: torch.device) -> None:
        self._config = config = adapter.config
        image, data = config.generate.image, config.data
        self._pipeline = (WanImageToVideoPipeline if image else WanPipeline)(
            tokenizer=None,
            text_encoder=None,
            vae=_load_vae(encoders, device),
            scheduler=adapter.scheduler_class(**adapter.family.scheduler_config(config)),
            **transformers,
            **adapter.family.pipeline_options(config.model),
        )
        self._pipeline.set_progress_bar_config(disable=True)
        self._image = {"image": fit(read_image(Path(image)), data.height, data.width)} if image else {}

    def sample(
        self, prompt: Conditioning, negative: Conditioning, seed: int, on_step: Callable[[], None], to: Path | None
    ) -> None:
        def on_step_end(*arguments: Any) -> dict[str, Tensor]:
            on_step()
            return arguments[-1]

        data, options = self._config.data, self._config.generate
        (frames,) = self._pipeline(
            **self._image,
            prompt_embeds=prompt[TEXT],
            negative_prompt_embeds=negative[TEXT],
            num_frames=data.frames,
            height=data.height,
            width=data.width,
            num_inference_steps=options.steps,
            guidance_scale=options.guidance,
            generator=torch.Generator().manual_seed(seed),
            output_type="np" if to else "latent",
            callback_on_step_end=on_step_end,
        ).frames
        if to:
            write_mp4(to, (frames * 255).round().astype("uint8"), data.fps)


def _load_vae(folder: Path, device: torch.device) -> Any:
    return AutoencoderKLWan.from_pretrained(folder / "vae").to(device).eval()
