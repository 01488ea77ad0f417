"""Finds a run's encoders, and has them fill the cache of latents before the transformer is built."""

import gc
from pathlib import Path

import torch

from primus.backends.diffusion.adapter import Adapter
from primus.config.places import latents_cache
from primus.data.rank_group import RankGroup
from primus.data.video.cache import Cache, digest, unwritable
from primus.data.video.encoding import fill_cache
from primus.data.video.listing import LISTING, require_clips
from primus.io.files import atomic_folder, write_json


def encode(adapter: Adapter, device: torch.device, ranks: RankGroup) -> None:
    """Encodes what the cache lacks of the run's clips and prompts, and writes the run's list of clips."""
    config, folder = adapter.config, encoders_folder(adapter)
    listing = fill_cache(Cache.of(config, folder), adapter.encoders(folder, device), ranks)
    gc.collect()  # the transformer needs the encoders' memory
    torch.cuda.empty_cache()
    if listing is not None:
        if ranks.rank == 0:
            write_json(config.folder / LISTING, listing)
        ranks.gather(None)
        require_clips(config, listing)


def encoders_folder(adapter: Adapter) -> Path:
    """Returns the folder of the pipeline that has the run's encoders. It may lack its transformers.

    Named encoders are downloaded if need be. A model that names none gets tiny random ones, in the cache.
    """
    config, family = adapter.config, adapter.family
    if files := family.encoder_files(config):
        return files.folder()
    folder = latents_cache(config) / f"tiny-{digest(*adapter.tiny_encoders_key())}"
    try:
        if not folder.is_dir():
            with atomic_folder(folder) as draft:
                adapter.write_tiny_encoders(draft)
    except OSError as error:
        if not folder.is_dir():  # otherwise another rank was first, with the same files
            raise unwritable(folder.parent, error) from None
    return folder
