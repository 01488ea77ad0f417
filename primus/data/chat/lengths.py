"""Batches unpacked conversations by their length, so that little of a batch is padding.

The order depends on the global batch and the seed, and not on the layout. Any change to it would give other samples to
runs that resume.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from primus.data.order import shuffled

MAX_LENGTHS = 8
"""The most lengths that a run's batches have. A compiled block is compiled once for each."""
_LEAST_SAVING = 0.02
"""The fraction of all padded tokens that a further length must save to be worth its compilation."""
_MAX_WINDOW_STEPS, _MIN_WINDOWS = 50, 4
"""How many steps' samples are sorted together, and how few such windows an epoch may have, so that epochs differ."""


def batch_lengths(sizes: NDArray[np.int64], longest: int, unit: int) -> list[int]:
    """Returns a few lengths to pad to, in rising order. Each is a multiple of `unit`, or else is `longest`.

    It starts from the length that holds every size, and then adds whichever length saves the most padding.
    """
    candidates, counts = np.unique(np.minimum(-(-sizes // unit) * unit, longest), return_counts=True)
    padded, lengths = np.full_like(candidates, candidates[-1]), [int(candidates[-1])]
    while len(lengths) < MAX_LENGTHS:
        up_to = counts.cumsum()
        shorter = np.append(0, up_to)[np.searchsorted(padded, padded)]  # these are padded to a shorter length already
        savings = (up_to - shorter) * (padded - candidates)
        if savings[best := savings.argmax()] < _LEAST_SAVING * (padded @ counts):
            break
        lengths.append(int(candidates[best]))
        padded[: best + 1] = np.minimum(padded[: best + 1], candidates[best])
    return sorted(lengths)


class GroupedEpoch:
    """The order of one epoch, in which each step has samples of about one length.

    The epoch is shuffled and cut into windows. Each window is sorted by length and cut into steps, which are shuffled.
    """

    def __init__(self, size_of: Callable[[int], int], count: int, batch: int, start: int, key: object) -> None:
        """Orders `count` samples for steps of `batch` samples. The run has taken `start` samples before this epoch."""
        self._size_of, self._count, self._batch, self._key, self._opens_run = size_of, count, batch, key, not start
        self._head = -start % batch  # these complete the step in which the last epoch ended
        self.window_size = batch * max(1, min(_MAX_WINDOW_STEPS, count // (_MIN_WINDOWS * batch)))
        self._last: tuple[int, list[int]] = -1, []

    def __getitem__(self, place: int) -> int:
        if place < self._head:
            return shuffled(place, self._count, self._key)
        number, within = divmod(place - self._head, self.window_size)
        if (last := self._last)[0] != number:
            self._last = last = number, self._window(number)
        return last[1][within]

    def _window(self, number: int) -> list[int]:
        first, batch = self._head + number * self.window_size, self._batch
        places = range(first, min(first + self.window_size, self._count))
        samples, steps = [shuffled(place, self._count, self._key) for place in places], len(places) // batch
        by_length = sorted(samples[: steps * batch], key=self._size_of, reverse=True)
        order = [shuffled(step, steps, (self._key, number)) for step in range(steps)]
        if self._opens_run and not number:  # a run that lacks memory for long samples then finds that out at once
            order.sort(key=bool)
        return [each for step in order for each in by_length[step * batch :][:batch]] + samples[steps * batch :]
