"""`data=mock`: made-up samples that need no file or network, and that a model can learn.

A sample of tokens counts upwards, and at random places jumps to a random token, mostly a low one. The skew is learnt
within a few steps, and the counting after that. The jumps cannot be learnt, so the loss never nears 0. A diffusion
model gets the latents of `primus.data.video.mock`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from primus.config.schema import RunConfig
from primus.data.base import DataSource
from primus.data.loaders.base import Loader
from primus.plugins import family_of

if TYPE_CHECKING:
    from primus.data.readers.token_ids import Tokens

JUMP_CHANCE = 0.25


class Mock(DataSource):
    name, modality, is_synthetic = "mock", None, True

    def fingerprint(self, config: RunConfig) -> str:
        return "mock-1"

    def sample(self, config: RunConfig, index: int, *, held_out: bool) -> Tokens:
        import numpy as np

        vocab_size = config.model.vocab_size
        places = np.arange(config.train.seq_len + 1)
        coin, height = np.random.default_rng([config.seed, int(held_out), index]).random((2, len(places)))
        targets = (vocab_size ** (height**2)).astype(np.int64) - 1
        last_jump = np.maximum.accumulate(np.where(coin < JUMP_CHANCE, places, 0))
        return (targets[last_jump] + places - last_jump) % vocab_size

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        if not family_of(config).reads_latents:
            return super().loader(config, dp_rank)
        from primus.data.video.loader import VideoLoader
        from primus.data.video.mock import mock_clips

        return VideoLoader(config, dp_rank, mock_clips(config))
