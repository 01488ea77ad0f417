"""The position of the loader of local text or tokens."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from primus.data.loaders.consumption import ConsumptionPosition
from primus.data.loaders.identity import Position


class StoredOrder(TypedDict):
    """The fields of an `Order`, in which JSON has turned the tuples into lists."""

    texts: Sequence[Sequence[Any]]
    seq_len: int
    key: Sequence[int] | None
    cursor: int
    avoids_seen: bool


class MixedPosition(Position, ConsumptionPosition):
    """The position of a `MixedLoader`.

    A checkpoint of format 1 has no orders. They cannot be added without the tokens, so the loader works them out.
    """

    next_sample: int
    orders: NotRequired[list[StoredOrder]]
    """Each dataset's order, and how far it has been read."""
    earlier_orders: NotRequired[list[StoredOrder]]
    """The orders that the run's ancestors read in, oldest first, by which a branch knows what has been seen."""
