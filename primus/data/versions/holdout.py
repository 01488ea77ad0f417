"""Holds conversations out as reader versions 1 and 2 did. What it does must not change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from primus.errors import Refusal

if TYPE_CHECKING:
    from primus.data.chat.holdout import Numbers
    from primus.data.chat.packing import Examples


class EvenHoldout:
    """A `Holdout` that takes evenly spaced examples. It chooses by place, so it has no bound on their hashes."""

    bound = 0.0

    def __init__(self, examples: Examples) -> None:
        self._examples = examples

    def choose(self, numbers: Numbers) -> Numbers:
        if (total := len(numbers)) < 2:
            raise Refusal("One conversation cannot be both trained on and held out. Add others, or data.eval_path.")
        count = min(max(1, round(total * (self._examples.config.data.holdout or 0))), total - 1)
        return numbers[[(2 * each + 1) * total // (2 * count) for each in range(count)]]

    def identities(self, numbers: Sequence[int]) -> set[int]:
        return {hash(self._examples.conversations(number)[0].tobytes()) for number in numbers}
