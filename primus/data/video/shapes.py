"""A clip's shape in pixels, latents and tokens, and the buckets that clips are cut to."""

import math
from typing import NamedTuple

from primus.config.schema import Config, RunConfig
from primus.config.schema.model import Model
from primus.errors import counted

FRAME_STRIDE = 4
"""The VAE gives the first frame a latent of its own, and one to every four after it."""
PATCH = 2
"""A token is a square of latents, this many on a side."""
TEXT_TOKENS = 512
"""The pipeline pads every prompt to this length with zeros, and the model attends to the padding too."""
_ASPECT_RATIOS = (1, 4 / 3, 3 / 4, 16 / 9, 9 / 16)
_SHARES_OF_THE_LENGTH = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8)


class Shape(NamedTuple):
    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{counted(self.frames, 'frame')} of {self.height}x{self.width}"


def clip_shape(config: Config) -> Shape:
    """In pixels. No bucket has more tokens."""
    return Shape(config.data.frames, config.data.height, config.data.width)


def latent_shape(model: Model, clip: Shape) -> Shape:
    stride = model.video.vae_stride
    return Shape((clip.frames - 1) // FRAME_STRIDE + 1, clip.height // stride, clip.width // stride)


def tokens_in(latent: tuple[int, ...]) -> int:
    return math.prod(latent[-3:]) // PATCH**2


def bucket_size(config: RunConfig, aspect_ratio: float) -> tuple[int, int]:
    """Height and width for a picture whose width is `aspect_ratio` times its height."""
    height, width = config.data.height, config.data.width
    sizes = [(height, width)]
    if config.data.buckets:
        unit = config.model.video.vae_stride * PATCH
        area = height * width // unit**2
        # Near the configured ratio, either way up, the configured size is the better bucket.
        others = [each for each in _ASPECT_RATIOS if abs(abs(math.log(each)) - abs(math.log(width / height))) > 0.1]
        rows = [min(area, max(1, round(math.sqrt(area / each)))) for each in others]
        sizes += [(width, height), *((each * unit, area // each * unit) for each in rows)]
    return min(sizes, key=lambda size: abs(math.log(size[1] / size[0] / aspect_ratio)))


def fewest_frames(config: RunConfig) -> int:
    data = config.data
    return min(data.frames, data.min_frames or FRAME_STRIDE + 1) if data.buckets else data.frames


def bucket_length(config: RunConfig, frames: int) -> int | None:
    """The longest that a video of so many frames fills, or None if it is too short."""
    groups, fewest = (config.data.frames - 1) // FRAME_STRIDE, fewest_frames(config)
    lengths = [fewest, *(FRAME_STRIDE * int(groups * share) + 1 for share in _SHARES_OF_THE_LENGTH)]
    return max((length for length in lengths if fewest <= length <= frames), default=None)
