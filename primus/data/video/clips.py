"""Clips that are ready to train on, whether they are cached or made up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Encoded:
    shape: tuple[int, ...]
    """Of the latents. Clips of one shape make a bucket."""
    latents: Callable[[], Floats]
    text: Callable[[], Floats]
    """The caption's embedding, without its padding."""


@dataclass(frozen=True)
class Clips:
    training: Sequence[Encoded]
    held_out: Sequence[Encoded]
    no_caption: Floats
    """The embedding of an empty caption."""
    longest_text: int
    fingerprint: str
