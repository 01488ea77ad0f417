"""How a clip's frames and pixels become Wan's latents and tokens."""

import math
from typing import NamedTuple

from primus.config.schema import Model, RunConfig

FRAME_STRIDE = 4
"""The VAE gives the first frame a latent of its own, and one to every four after it."""
PATCH = 2
"""A token is a square of latents, this many on a side."""
TEXT_TOKENS = 512
"""The pipeline pads every prompt to this length with zeros, and the model attends to the padding too."""


class Shape(NamedTuple):
    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.frames} frame{'s' * (self.frames > 1)} of {self.height}x{self.width}"


def clip_shape(config: RunConfig) -> Shape:
    """In pixels. No bucket has more tokens."""
    return Shape(config.data.frames, config.data.height, config.data.width)


def latent_shape(model: Model, clip: Shape) -> Shape:
    stride = model.video.vae_stride
    return Shape((clip.frames - 1) // FRAME_STRIDE + 1, clip.height // stride, clip.width // stride)


def tokens_in(latent: tuple[int, ...]) -> int:
    return math.prod(latent[-3:]) // PATCH**2


def tokens_per_sample(config: RunConfig) -> int:
    """Of any kind of model."""
    if config.model.is_video:
        return tokens_in(latent_shape(config.model, clip_shape(config)))
    return config.train.seq_len
