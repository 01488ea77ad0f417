"""The batch of a diffusion model: latents, their noise, and the named conditioning that the model's family asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a launch that reads no clips never waits for numpy
    import numpy as np
    from numpy.typing import NDArray

LATENTS, TEXT = "latents", "text"
"""The names of the two arrays that every family's encoders make: a clip's latents, and its caption's embedding."""


@dataclass(frozen=True)
class DiffusionBatch:
    """What one forward pass of one rank takes. Everything that is random about it has been drawn already."""

    latents: NDArray[np.float32]
    """The clean, normalised latents: `[local_batch_size, channels, frames, height, width]`. A picture has one frame."""
    noise: NDArray[np.float32]
    """Gaussian noise in the shape of `latents`."""
    sigmas: NDArray[np.float32]
    """Each sample's noise level, from 0 to 1."""
    is_noisy: NDArray[np.bool_]
    """`[local_batch_size, frames]`. It is False for a frame that the model is given clean, and is not scored on."""
    conditioning: Mapping[str, NDArray[np.float32]]
    """What the model is told about each sample, by name. `text` is `[local_batch_size, rows, text_dim]`, padded with
    zeros. The model's family declares any others."""
    counts: NDArray[np.bool_]
    """False for a sample that only fills up the batch."""
    expert: int
    """Which of the model's transformers takes the batch, if it has one for each range of noise levels."""
