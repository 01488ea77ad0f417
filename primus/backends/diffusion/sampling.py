"""Scatters a run's prompts over the data-parallel ranks, and has the family's sampler write a file for each."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from primus.backends.diffusion.adapter import Adapter, Conditioning
from primus.backends.diffusion.encoding import encoders_folder
from primus.data.rank_group import RankGroup
from primus.data.video.batch import TEXT
from primus.data.video.cache import Cache, load_all
from primus.data.video.loader import padded_texts
from primus.data.video.prompts import prompts_of


@torch.no_grad()
def generate_files(
    adapter: Adapter,
    transformers: Mapping[str, Any],
    device: torch.device,
    data_rank: int,
    folder: Path,
    ranks: RankGroup,
) -> dict[Path, str]:
    """Returns all ranks' files, each with its prompt.

    A rank that has no prompt left repeats the last, since FSDP needs every rank in each forward pass.
    """
    config, dp = adapter.config, adapter.config.parallelism.dp
    cache, prompts = Cache.of(config, encoders_folder(adapter)), prompts_of(config)
    sampler = adapter.sampler(transformers, cache.encoders, device)
    files = [folder / f"{index:03}-{_slug(prompt)}{sampler.suffix}" for index, prompt in enumerate(prompts)]
    turns, done = range(data_rank, -(-len(prompts) // dp) * dp, dp), 0

    def conditioning(prompt: str) -> Conditioning:
        arrays = {name: array[None] for name, array in load_all(cache.caption_files(prompt)).items()}
        arrays[TEXT] = padded_texts(list(arrays[TEXT]), adapter.family.text_tokens)
        return {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}

    def on_step() -> None:
        nonlocal done
        done += 1
        ranks.progress("generating", done, len(turns) * config.generate.steps)

    for index in turns:
        writes = index < len(prompts) and ranks.rank % config.parallelism.cp == 0
        prompt, negative = map(conditioning, (prompts[min(index, len(prompts) - 1)], config.generate.negative_prompt))
        sampler.sample(prompt, negative, config.seed + index, on_step, files[index] if writes else None)
    ranks.gather(None)
    return dict(zip(files, prompts, strict=True))


def _slug(prompt: str) -> str:
    return re.sub(r"\W+", "-", prompt.lower())[:48].strip("-") or "video"
