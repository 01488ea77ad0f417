"""Generates videos with diffusers' own pipelines around the live, sharded transformers."""

import re
from pathlib import Path
from typing import Any

import primus.backends.diffusion.patches  # noqa: F401

import torch
from diffusers import UniPCMultistepScheduler, WanImageToVideoPipeline, WanPipeline
from torch import Tensor

from primus.backends.diffusion.encoders import encoders_folder, load_vae
from primus.config.schema import RunConfig
from primus.data import Share
from primus.data.video.cache import Cache, load
from primus.data.video.frames import fit, read_image, write_mp4
from primus.data.video.manifest import prompts_of
from primus.data.video.shapes import TEXT_TOKENS
from primus.weights.pipeline import pipeline_options, scheduler_config


@torch.no_grad()
def generate_videos(
    config: RunConfig, transformers: dict[str, Any], device: torch.device, data_rank: int, folder: Path, share: Share
) -> dict[Path, str]:
    """Each data-parallel rank takes a prompt. One that has none left repeats the last, since FSDP needs them all."""
    options, data, dp = config.generate, config.data, config.parallelism.dp
    cache, prompts = Cache.of(config, encoders_folder(config)), prompts_of(config)
    files = [folder / f"{index:03}-{_slug(prompt)}.mp4" for index, prompt in enumerate(prompts)]
    pipeline = (WanImageToVideoPipeline if options.image else WanPipeline)(
        tokenizer=None,
        text_encoder=None,
        vae=load_vae(cache.encoders, device),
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
