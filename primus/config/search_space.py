"""Reads what a search may vary from a sweep's arguments, and turns a point of that space into overrides."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from primus.config import keys
from primus.config.grammar import MAX_POINTS, Interval
from primus.config.groups import Catalog
from primus.config.overrides import CHOICES, Override, Point
from primus.config.secrets import refuse_secrets
from primus.config.sweeps import sweep_axes
from primus.errors import Refusal

Params = Mapping[str, int | float]
"""A point of a search space. It holds, by key, a number in the key's interval or the index of one of its values."""
_DIGITS = 4


@dataclass(frozen=True)
class Dimension:
    """A key that a search varies, over a list of values or over an interval."""

    key: str
    values: tuple[Any, ...] = ()
    interval: Interval | None = None

    @property
    def is_whole(self) -> bool:
        """Returns whether the interval holds whole numbers only: it is Hydra's `int(...)`, or the key is an integer."""
        assert self.interval
        kinds = keys.alternatives(keys.type_of(self.key))
        return isinstance(self.interval.low, int) or (int in kinds and float not in kinds)

    @property
    def is_ordered(self) -> bool:
        """Returns whether the values are numbers in order, as in a `range`, so that neighbours should score alike."""
        are_numbers = all(type(each) in (int, float) for each in self.values)
        return are_numbers and list(self.values) in (sorted(self.values), sorted(self.values, reverse=True))

    @property
    def bounds(self) -> tuple[float, float]:
        if not self.interval:
            return 0, len(self.values) - 1
        low, high = self.interval.low, self.interval.high
        return (math.ceil(low), math.floor(high)) if self.is_whole else (low, high)

    @property
    def size(self) -> float:
        low, high = self.bounds
        return math.inf if self.interval and not self.is_whole else high - low + 1

    def at(self, param: float) -> Override:
        """Returns the override for a drawn parameter.

        A number is rounded, so that the command printed for a trial is short and reproduces it exactly.
        """
        if not self.interval:
            return Override(self.key, self.values[int(param)])
        if self.is_whole:
            return Override(self.key, round(param))
        low, high = self.bounds
        digits = _DIGITS + max(0, math.floor(math.log10(max(-low, high) / (high - low))))
        return Override(self.key, min(max(float(f"{param:.{digits}g}"), low), high))

    def __str__(self) -> str:
        if not self.interval:
            return f"{self.key}={','.join(str(Override(self.key, each)).partition('=')[2] for each in self.values)}"
        return f"{self.key}={'log ' * self.interval.is_log}interval({self.bounds[0]:g}, {self.bounds[1]:g})"


@dataclass(frozen=True)
class Space:
    """The overrides that all trials of a search share, and the keys that it varies."""

    fixed: Point
    dimensions: tuple[Dimension, ...]
    has_other_points: bool = False
    """Whether the sweep file lists several `points`, which a search refuses."""

    @classmethod
    def of(cls, arguments: Sequence[str], catalog: Catalog) -> "Space":
        found, has_other_points = sweep_axes(arguments, catalog)
        for each in (each for axis in found for each in axis):
            refuse_secrets({each.key: each.value} if "${" not in str(each.value) else {})
        axes = {axis[0].key: list({str(each): each for each in axis}.values()) for axis in found}.values()
        fixed = tuple(axis[0] for axis in axes if not (axis[1:] or isinstance(axis[0].value, Interval)))
        return cls(fixed, tuple(_dimension(axis) for axis in axes if axis[0] not in fixed), has_other_points)

    @property
    def size(self) -> float:
        return math.prod(each.size for each in self.dimensions)

    @property
    def first(self) -> dict[str, int | float]:
        """Returns the point with the first value of each list and the middle of each interval."""
        return {each.key: sum(each.bounds) / 2 if each.interval else 0 for each in self.dimensions}

    def varied(self, params: Params) -> Point:
        return tuple(each.at(params[each.key]) for each in self.dimensions)

    def point(self, params: Params) -> Point:
        return (*self.fixed, *self.varied(params))

    def check(self) -> None:
        if self.has_other_points:
            raise Refusal("A search draws its own points. Give it a sweep file with `overrides:` alone.")
        if not self.dimensions:
            raise Refusal("A search needs something to vary, such as 'optimizer.lr=tag(log, interval(1e-4, 1e-2))'.")
        for each in self.dimensions:
            if each.key.startswith(("search.", "run.dir", "launcher", "task", "dry_run", "rehearse")):
                raise Refusal(f"{each.key} is the same for the whole search, and cannot be varied. Give one value.")
            if len(each.values) > MAX_POINTS:
                raise Refusal(f"{each.key} has more than {MAX_POINTS:,} values. Use interval(LOW, HIGH).")


def _dimension(axis: Sequence[Override]) -> Dimension:
    key, interval = axis[0].key, axis[0].value
    if not isinstance(interval, Interval):
        return Dimension(key, tuple(each.value for each in axis))
    if key in CHOICES or {int, float, Any}.isdisjoint(keys.alternatives(keys.type_of(key))):
        raise Refusal(f"{key} takes no number, so it has no interval. List its values with commas.")
    dimension = Dimension(key, interval=interval)
    if not (math.isfinite(interval.high - interval.low) and dimension.bounds[0] < dimension.bounds[1]):
        raise Refusal(f"The interval of {key} is empty or endless. Give interval(LOW, HIGH), with LOW below HIGH.")
    if interval.is_log and interval.low <= 0:
        raise Refusal(f"The interval of {key} is tagged log, so it must lie above 0. Raise its start.")
    return dimension
