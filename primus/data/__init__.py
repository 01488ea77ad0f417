"""Data sources, and the readers that they share. Batches are numpy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

IGNORED = -100
"""A label that counts for nothing in the loss."""


@dataclass(frozen=True)
class Batch:
    """One forward pass of one rank. Both arrays are `[local_batch_size, seq_len]`."""

    inputs: NDArray[np.int64]
    labels: NDArray[np.int64]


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


class Share(Protocol):
    """One rank's place in work that all the ranks divide."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]:
        """Every rank's value. All ranks call it together."""

    def progress(self, doing: str, done: int, total: int) -> None:
        """Shows that the rank is alive, and the user how far it is. All ranks call it together."""

    def say(self, message: str, *, warning: bool = False) -> None:
        """Tells the user, once however many ranks call it."""


class Loader(Protocol):
    """One data-parallel rank's view of the data."""

    def next_step(self) -> Sequence[Batch | VideoBatch]:
        """This rank's `grad_accum` batches of the next step."""

    def held_out(self) -> Sequence[Batch | VideoBatch]:
        """This rank's evaluation batches: the same at each call, and as many on every rank.

        Rows that only fill up a batch have `IGNORED` labels.
        """

    def position(self) -> dict[str, Any]:
        """Where the next step starts, as JSON. Ranks that report the same key report the same value."""

    def seek(self, position: dict[str, Any]) -> None:
        """Go on from the union of all ranks' positions, which may come from another layout."""
