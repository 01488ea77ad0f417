"""Chooses the conversations that are held out: those with the lowest hashes.

A hash depends on nothing but its conversation, so copies stay together. A branch is told below which hash its parent
trained on nothing, and so can add, drop or reorder data and still evaluate on what the weights never saw.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from primus.config.schema import Config
from primus.errors import Refusal

_HASHES = 2**32
Numbers = NDArray[np.int64]


class Holdout(Protocol):
    """A way to set `data.holdout` of the examples apart."""

    @property
    def bound(self) -> float:
        """Returns the fraction of all hashes below which no example is trained on, or 0 if there is no such bound."""

    def choose(self, numbers: Numbers) -> Numbers:
        """Returns the numbers of the examples to hold out, from among the given ones."""

    def identities(self, numbers: Sequence[int]) -> set[int]:
        """Returns hashes by which the same examples can be recognised in other data."""


class HashHoldout:
    """A `Holdout` that takes the examples with the lowest hashes."""

    def __init__(self, config: Config, hashes: Numbers, fits: NDArray[np.bool_]) -> None:
        """Takes each example's hash, and whether it fits in a sample."""
        self._config, self._hashes, self._fits = config, hashes, fits

    @cached_property
    def bound(self) -> float:
        data, inherited = self._config.data, self._config.branch.holdout_below
        if not data.holdout or data.eval_path:
            return 0.0
        if len(distinct := np.unique(self._hashes[self._fits])) < 2:
            raise Refusal("One conversation cannot be both trained on and held out. Add others, or data.eval_path.")
        bound = float(distinct[min(max(1, round(len(distinct) * data.holdout)), len(distinct) - 1)] / _HASHES)
        # A branch that has none of its parent's held-out conversations has other data, which its launch compares.
        return min(bound, inherited) if inherited and distinct[0] < inherited * _HASHES else bound

    def choose(self, numbers: Numbers) -> Numbers:
        return numbers[self._hashes[numbers] < self.bound * _HASHES]

    def identities(self, numbers: Sequence[int]) -> set[int]:
        return set(self._hashes[list(numbers)].tolist())
