"""Made-up latents and conditioning that a diffusion model can learn: each of a few captions has its own wave."""

from functools import partial

import numpy as np

from primus.config.schema import RunConfig
from primus.data.video.batch import TEXT
from primus.data.video.cache import Arrays, Floats
from primus.data.video.family import diffusion_family
from primus.data.video.loader import Clips, Encoded

KINDS = 8
TEXT_ROWS = 30


def mock_clips(config: RunConfig) -> Clips:
    family = diffusion_family(config)
    latent, of_caption = family.latent_shape(config), family.caption_conditioning(config.model)
    rows, text_dim = of_caption[TEXT]
    of_caption = of_caption | {TEXT: (min(rows, TEXT_ROWS), text_dim)}
    shapes = of_caption | family.clip_conditioning(config.model, latent)
    clips = [Encoded(latent, partial(_wave, latent, kind), partial(_random, shapes, kind)) for kind in range(KINDS)]
    no_caption = _random(of_caption | {TEXT: (1, text_dim)}, KINDS)
    return Clips(clips, clips, no_caption, of_caption[TEXT][0], "mock-1")


def _wave(shape: tuple[int, ...], kind: int) -> Floats:
    rates = np.random.default_rng([0, kind]).random(len(shape)) * (3, 0.5, 0.5, 0.5)
    phases = np.ix_(*((rate * np.arange(size)).astype(np.float32) for rate, size in zip(rates, shape, strict=True)))
    return np.float32(2**0.5) * np.sin(sum(phases, np.float32(kind)))


def _random(shapes: dict[str, tuple[int, ...]], kind: int) -> Arrays:
    draw = np.random.default_rng([1, kind])
    return {name: draw.standard_normal(shape, np.float32) for name, shape in shapes.items()}
