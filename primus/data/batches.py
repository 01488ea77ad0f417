"""What one forward pass of one rank takes, as numpy arrays."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # a launch that reads no text never waits for numpy
    import numpy as np
    from numpy.typing import NDArray


IGNORED = -100
"""A label that counts for nothing in the loss."""


@dataclass(frozen=True)
class Batch:
    """One forward pass of one rank. The arrays are `[local_batch_size, seq_len]`."""

    inputs: NDArray[np.int64]
    labels: NDArray[np.int64]
    positions: NDArray[np.int64] | None = field(default=None, kw_only=True)
    """Each token's place in its document, where documents are isolated."""
    step: StepCounts | None = field(default=None, kw_only=True)
    """Where samples have padding."""


class StepCounts(NamedTuple):
    """Of a step's global batch, without its padding."""

    tokens: int
    trained_tokens: int
    attention_span: float
    """The mean over the tokens of their document's length."""
    tokens_so_far: int


@dataclass(frozen=True)
class PreferenceBatch(Batch):
    """Whole pairs, each as two documents: the prompt with the chosen answer, and with the rejected one."""

    answers: NDArray[np.int64]
    """Each token's document: `2 * n` is the chosen one of this batch's pair `n`. Padding comes after them all."""
    pairs: NDArray[np.int64]
    """Each pair's number in the data."""
    reference: NDArray[np.float32] | None
    """`[pairs, 2]`: the answers' log-probabilities under the starting weights, once they are known."""


@dataclass(frozen=True)
class VideoBatch:
    """One forward pass of one rank, with all that is random about it already drawn."""

    latents: NDArray[np.float32]
    """`[local_batch_size, channels, frames, height, width]`, normalised."""
    noise: NDArray[np.float32]
    sigmas: NDArray[np.float32]
    """Each sample's noise level, from 0 to 1."""
    text: NDArray[np.float32]
    """`[local_batch_size, rows, text_dim]`. If it is trimmed, it ends in at least two rows of padding."""
    starts_from_image: NDArray[np.bool_]
    counts: NDArray[np.bool_]
    """False for a row that only fills up the batch."""
    expert: int
