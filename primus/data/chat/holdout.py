"""Chooses the conversations that are held out: those with the lowest hashes.

A hash depends on nothing but its conversation, so copies stay together. A branch is told below which hash its parent
trained on nothing, and so can add, drop or reorder data and still evaluate on what the weights never saw.
"""

import numpy as np
from numpy.typing import NDArray

from primus.errors import Refusal

_HASHES = 2**32
Numbers = NDArray[np.int64]


def held_out_below(keys: Numbers, share: float, inherited: float | None) -> float:
    """Returns the bound below which records are held out, as a share of all hashes."""
    if len(distinct := np.unique(keys)) < 2:
        raise Refusal("One conversation cannot be both trained on and held out. Add others, or data.eval_path.")
    own = float(distinct[min(max(1, round(len(distinct) * share)), len(distinct) - 1)] / _HASHES)
    # With none of its parent's held-out conversations, a branch has other data, which its launch compares.
    return min(own, inherited) if inherited and is_below(distinct[:1], inherited).any() else own


def is_below(keys: Numbers, bound: float) -> NDArray[np.bool_]:
    return keys < bound * _HASHES


def evenly_spread(numbers: Numbers, share: float) -> Numbers:
    """Returns those that `data.reader_version` 1 and 2 hold out."""
    if len(numbers) < 2:
        raise Refusal("One conversation cannot be both trained on and held out. Add others, or data.eval_path.")
    count = min(max(1, round(len(numbers) * share)), len(numbers) - 1)
    return numbers[(2 * np.arange(count) + 1) * len(numbers) // (2 * count)]
