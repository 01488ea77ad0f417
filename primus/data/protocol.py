"""What the training loop asks of any source of data."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
"""A label that counts for nothing in the loss."""


@dataclass(frozen=True)
class Batch:
    """One forward pass of one rank. Both arrays are `[local_batch_size, seq_len]`."""

    inputs: NDArray[np.int64]
    labels: NDArray[np.int64]


class Loader(Protocol):
    """One data-parallel rank's view of the data."""

    def next_step(self) -> list[Batch]:
        """This rank's `grad_accum` batches of the next step."""

    def held_out(self) -> list[Batch]:
        """This rank's evaluation batches: the same at each call, and as many on every rank.

        Rows that only fill up a batch have `IGNORED` labels.
        """

    def position(self) -> dict[str, Any]:
        """Where the next step starts, as JSON. Ranks that report the same key report the same value."""

    def seek(self, position: dict[str, Any]) -> None:
        """Go on from the union of all ranks' positions, which may come from another layout."""
