"""Inference through diffusers' own pipelines: encoding clips and prompts, and generating videos."""

import functools
import gc
import re
from pathlib import Path
from typing import Any

import primus.backends.diffusion.patches  # noqa: F401

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from primus.config.schema import RunConfig
from primus.data.rank_group import RankGroup
from primus.data.video import prompts_of
from primus.data.video.cache import Cache, Floats, load
from primus.data.video.frames import Frames, fit, read_image, write_mp4
from primus.data.video.shapes import TEXT_TOKENS
from primus.weights.pipeline import pipeline_options, scheduler_config
from primus.weights.source import encoder_files


def encoders_folder(config: RunConfig) -> Path:
    """A diffusers pipeline's folder, of which the transformers may be missing."""
    if files := encoder_files(config):
        return files.folder()
    from primus.backends.diffusion.tiny import tiny_encoders

    return tiny_encoders(config)


def _load_vae(folder: Path, device: torch.device) -> Any:
    return AutoencoderKLWan.from_pretrained(folder / "vae").to(device).eval()


class WanEncoders:
    """The VAE and the text encoder, each loaded only when there is something for it to encode."""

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
        return _load_vae(self._folder, self._device)

    @functools.cached_property
    def _text_pipeline(self) -> Any:
        from diffusers import WanPipeline
        from transformers import AutoTokenizer, UMT5EncoderModel

        dtype = torch.float32 if self._device.type == "cpu" else torch.bfloat16
        encoder = UMT5EncoderModel.from_pretrained(self._folder / "text_encoder", dtype=dtype).to(self._device)
        return WanPipeline(AutoTokenizer.from_pretrained(self._folder / "tokenizer"), encoder, None, None)


@torch.no_grad()
def generate_videos(
    config: RunConfig,
    transformers: dict[str, Any],
    device: torch.device,
    data_rank: int,
    folder: Path,
    share: RankGroup,
) -> dict[Path, str]:
    """Each data-parallel rank takes a prompt. One that has none left repeats the last, since FSDP needs them all."""
    from diffusers import UniPCMultistepScheduler, WanImageToVideoPipeline, WanPipeline

    options, data, dp = config.generate, config.data, config.parallelism.dp
    cache, prompts = Cache.of(config, encoders_folder(config)), prompts_of(config)
    files = [folder / f"{index:03}-{_slug(prompt)}.mp4" for index, prompt in enumerate(prompts)]
    pipeline = (WanImageToVideoPipeline if options.image else WanPipeline)(
        tokenizer=None,
        text_encoder=None,
        vae=_load_vae(cache.encoders, device),
        scheduler=UniPCMultistepScheduler(**scheduler_config(config)),
        **transformers,
        **pipeline_options(config.model),
    )
    pipeline.set_progress_bar_config(disable=True)
    image = {"image": fit(read_image(Path(options.image)), data.height, data.width)} if options.image else {}
    turns, done = range(data_rank, -(-len(prompts) // dp) * dp, dp), 0

    def report(*arguments: Any) -> dict[str, Tensor]:
        nonlocal done
        done += 1
        share.progress("generating", done, len(turns) * options.steps)
        return arguments[-1]

    for index in turns:
        writes = index < len(prompts) and share.rank % config.parallelism.cp == 0
        (frames,) = pipeline(
            **image,
            prompt_embeds=_embedding(cache, prompts[min(index, len(prompts) - 1)], device),
            negative_prompt_embeds=_embedding(cache, options.negative_prompt, device),
            num_frames=data.frames,
            height=data.height,
            width=data.width,
            num_inference_steps=options.steps,
            guidance_scale=options.guidance,
            generator=torch.Generator().manual_seed(config.seed + index),
            output_type="np" if writes else "latent",
            callback_on_step_end=report,
        ).frames
        if writes:
            write_mp4(files[index], (frames * 255).round().astype("uint8"), data.fps)
    share.gather(None)
    return dict(zip(files, prompts, strict=True))


def _embedding(cache: Cache, prompt: str, device: torch.device) -> Tensor:
    rows = torch.from_numpy(load(cache.text_file(prompt))).to(device)
    return torch.nn.functional.pad(rows, (0, 0, 0, TEXT_TOKENS - len(rows)))[None]


def _slug(prompt: str) -> str:
    return re.sub(r"\W+", "-", prompt.lower())[:48].strip("-") or "video"
