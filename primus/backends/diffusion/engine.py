"""The backend's entry points."""

import torch

from primus.backends.diffusion.export import export as export
from primus.backends.diffusion.pipelines import WanEncoders, encoders_folder
from primus.backends.diffusion.trainer import WanEngine
from primus.backends.diffusion.trial_blocks import compiled_blocks as compiled_blocks
from primus.backends.diffusion.trial_blocks import fp8_layers as fp8_layers
from primus.config.schema import RunConfig
from primus.data import Share
from primus.data.video.cache import LISTING, Cache, fill_cache, require_clips
from primus.runs.files import write_json

build = WanEngine


def encode(config: RunConfig, device: torch.device, share: Share) -> None:
    if not config.needs_encoders:
        return
    folder = encoders_folder(config)
    encoders = WanEncoders(folder, device)
    listing = fill_cache(Cache.of(config, folder), encoders, share)
    encoders.unload()
    if listing is not None:
        if share.rank == 0:
            write_json(config.folder / LISTING, listing)
        share.gather(None)
        require_clips(config, listing)
