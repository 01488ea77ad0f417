"""Made-up latents that need no file or encoder. Each is a wave that its caption decides, so a model can learn them."""

from functools import partial

import numpy as np

from primus.config.schema import RunConfig
from primus.config.video import clip_shape, latent_shape
from primus.data.video.clips import Clips, Encoded, Floats

KINDS = 8
TEXT_ROWS = 30


def mock_clips(config: RunConfig) -> Clips:
    shape = (config.model.video.latent_channels, *latent_shape(config.model, clip_shape(config)))
    clips = [Encoded(shape, partial(_wave, shape, kind), partial(_text, config, kind)) for kind in range(KINDS)]
    return Clips(clips, clips, _text(config, KINDS)[:1], TEXT_ROWS, "mock-1")


def _wave(shape: tuple[int, ...], kind: int) -> Floats:
    rates = np.random.default_rng([0, kind]).random(len(shape)) * (3, 0.5, 0.5, 0.5)
    phases = np.ix_(*((rate * np.arange(size)).astype(np.float32) for rate, size in zip(rates, shape, strict=True)))
    return np.float32(2**0.5) * np.sin(sum(phases, np.float32(kind)))


def _text(config: RunConfig, kind: int) -> Floats:
    return np.random.default_rng([1, kind]).standard_normal((TEXT_ROWS, config.model.video.text_dim), np.float32)
