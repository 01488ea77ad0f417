"""A clip's shape in pixels, latents and tokens, and the buckets that clips are cut to."""

import math
from typing import NamedTuple

from primus.config.schema import Config, RunConfig
from primus.data.video.family import diffusion_family
from primus.errors import counted

_ASPECT_RATIOS = (1, 4 / 3, 3 / 4, 16 / 9, 9 / 16)
_FRACTIONS_OF_THE_LENGTH = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8)


class Shape(NamedTuple):
    """A clip's size in pixels."""

    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{counted(self.frames, 'frame')} of {self.height}x{self.width}"


class LatentSpace(NamedTuple):
    """How a family's VAE turns pixels into latents, and its transformer turns latents into tokens."""

    channels: int
    stride: int
    """The pixels to a latent, along height and width."""
    frame_stride: int
    """The frames to a latent. The first frame has a latent of its own."""
    patch: int
    """A token is a square of latents, this many on a side."""

    @property
    def token_pixels(self) -> int:
        """Returns the side of a token, in pixels."""
        return self.stride * self.patch

    def latent_shape(self, clip: Shape) -> tuple[int, int, int, int]:
        """Returns the channels, frames, height and width of a clip's latents."""
        frames = (clip.frames - 1) // self.frame_stride + 1
        return self.channels, frames, clip.height // self.stride, clip.width // self.stride

    def clip_shape(self, latent: tuple[int, ...]) -> Shape:
        """Returns the size of the clip whose latents have that shape."""
        frames, height, width = latent[-3:]
        return Shape((frames - 1) * self.frame_stride + 1, height * self.stride, width * self.stride)

    def tokens_in(self, latent: tuple[int, ...]) -> int:
        """Returns the tokens of one sample whose latents have that shape."""
        return math.prod(latent[-3:]) // self.patch**2


def latent_space(config: Config) -> LatentSpace:
    return diffusion_family(config).latent_space(config.model)


def clip_shape(config: Config) -> Shape:
    """Returns the configured size of a clip. No bucket has more tokens."""
    return Shape(config.data.frames, config.data.height, config.data.width)


def bucket_size(config: RunConfig, aspect_ratio: float) -> tuple[int, int]:
    """Returns the height and width of the bucket for a picture whose width is `aspect_ratio` times its height."""
    height, width = config.data.height, config.data.width
    sizes = [(height, width)]
    if config.data.buckets:
        unit = latent_space(config).token_pixels
        area = height * width // unit**2
        # Near the configured ratio, either way up, the configured size is the better bucket.
        others = [each for each in _ASPECT_RATIOS if abs(abs(math.log(each)) - abs(math.log(width / height))) > 0.1]
        rows = [min(area, max(1, round(math.sqrt(area / each)))) for each in others]
        sizes += [(width, height), *((each * unit, area // each * unit) for each in rows)]
    return min(sizes, key=lambda size: abs(math.log(size[1] / size[0] / aspect_ratio)))


def fewest_frames(config: RunConfig) -> int:
    """Returns the length of the shortest bucket for videos."""
    data = config.data
    return min(data.frames, data.min_frames or latent_space(config).frame_stride + 1) if data.buckets else data.frames


def bucket_length(config: RunConfig, frames: int) -> int | None:
    """Returns the length of the longest bucket that a video of so many frames fills, or None if it fills none."""
    stride, fewest = latent_space(config).frame_stride, fewest_frames(config)
    groups = (config.data.frames - 1) // stride
    lengths = [fewest, *(stride * int(groups * fraction) + 1 for fraction in _FRACTIONS_OF_THE_LENGTH)]
    return max((length for length in lengths if fewest <= length <= frames), default=None)
