"""A rank's slice of a language model's batch under Ulysses context parallelism."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus.data.batches import Batch
from primus.kernels.ulysses import Ulysses


def own_tokens(whole: NDArray[Any], ulysses: Ulysses | None) -> NDArray[Any]:
    """Returns this rank's part of an array of `[samples, tokens]`."""
    return whole if ulysses is None else np.split(whole, ulysses.size, 1)[ulysses.rank].copy()


def positions_in(batch: Batch) -> NDArray[np.int64]:
    """Returns each token's position in its document, which is the whole sample unless the batch says otherwise."""
    return np.indices(batch.inputs.shape)[1] if batch.positions is None else batch.positions
