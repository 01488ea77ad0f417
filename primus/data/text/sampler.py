"""Decides the order in which a dataset's samples are read, and skips those that a branch's ancestors have seen."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self, cast

from primus.data.order import shuffled
from primus.data.text.dataset import TextDataset
from primus.data.text.position import StoredOrder

MOST_CANDIDATES = 8192
"""The most samples that a step may look at to find unseen ones. Every rank looks at all of them."""


@dataclass(frozen=True)
class Order:
    """The order of a dataset's samples, and how far it has been read. It can be used without the files."""

    texts: tuple[tuple[str, int], ...]
    """The fingerprint and the number of samples of each text."""
    seq_len: int
    key: tuple[int, int] | None
    """The seed, and the number that the dataset had in the mix when the order began. It is None without shuffling."""
    cursor: int = 0
    """The number of samples read or skipped so far, counted on through the epochs."""
    avoids_seen: bool = False
    """Whether the first epoch skips the samples that earlier orders have read."""

    @classmethod
    def from_json(cls, stored: StoredOrder) -> Self:
        texts, key = tuple((fingerprint, count) for fingerprint, count in stored["texts"]), stored["key"]
        return cls(texts, stored["seq_len"], (key[0], key[1]) if key else None, stored["cursor"], stored["avoids_seen"])

    def as_json(self) -> StoredOrder:
        return cast(StoredOrder, asdict(self))

    def __len__(self) -> int:
        return sum(count for _, count in self.texts)

    @property
    def is_avoiding(self) -> bool:
        """Returns whether the order is still in a first epoch that skips seen samples."""
        return self.avoids_seen and self.cursor < len(self)

    def has(self, fingerprint: str) -> bool:
        return any(fingerprint == each for each, _ in self.texts)

    def is_like(self, other: "Order") -> bool:
        """Returns whether both orders are of the same texts, with the same sample length and seed."""
        seeds = [each.key and each.key[0] for each in (self, other)]
        return (self.texts, self.seq_len, seeds[0]) == (other.texts, other.seq_len, seeds[1])

    def sample_at(self, cursor: int) -> int:
        """Returns the number of the sample that is read at a cursor."""
        epoch, place = divmod(cursor, len(self))
        return shuffled(place, len(self), (*self.key, epoch)) if self.key else place

    def seen_until(self, fingerprint: str, tokens: range) -> int | None:
        """Returns None if the present epoch has read none of some tokens of a text.

        Otherwise it returns the end of a stretch of that text which has been read, and which overlaps those tokens.
        """
        (epoch, done), first = divmod(self.cursor, len(self)), 0
        for each, count in self.texts:
            numbers = range(tokens.start // self.seq_len, min(-(-tokens.stop // self.seq_len), count))
            for number in numbers if each == fingerprint else ():
                if not self.key and first + number < done:
                    return min(done - first, count) * self.seq_len
                if self.key and shuffled(first + number, len(self), (*self.key, epoch), inverse=True) < done:
                    return (number + 1) * self.seq_len
            first += count
        return None

    def unseen_fraction(self, seq_len: int) -> float:
        """Estimates the fraction of the samples of length `seq_len` that the present epoch has not touched."""
        overlapped = (seq_len + self.seq_len - math.gcd(seq_len, self.seq_len)) / self.seq_len if self.key else 1
        return (1 - self.cursor % len(self) / len(self)) ** overlapped


class Sampler:
    """A dataset that is being read in an order. `earlier` are the orders in which the run's ancestors read."""

    def __init__(self, dataset: TextDataset, order: Order, earlier: Sequence[Order] = ()) -> None:
        self.dataset, self.order = dataset, order
        self._earlier = [list(_orders_of_this_epoch(earlier, text.fingerprint)) for text in dataset.texts]

    def take(self, count: int) -> Sequence[int]:
        """Moves on by `count` samples, and returns their cursors."""
        order, taken = self.order, list[int]()
        cursor = order.cursor
        while order.avoids_seen and cursor < len(order) and len(taken) < count:
            skipped = self._seen_from(cursor)
            taken += [] if skipped else [cursor]
            cursor += skipped or 1
        rest = range(cursor, cursor + count - len(taken))
        self.order = replace(order, cursor=rest.stop)
        return [*taken, *rest] if taken else rest

    def can_avoid_seen(self, per_step: float) -> bool:
        """Returns whether a step would find `per_step` unseen samples without looking at too many."""
        fractions = [math.prod(each.unseen_fraction(self.order.seq_len) for each in orders) for orders in self._earlier]
        unseen = sum(fraction * count for fraction, count in zip(fractions, self.dataset.counts, strict=True))
        in_file_order = not any(each.key for each in (self.order, *itertools.chain(*self._earlier)))
        return in_file_order or len(self.dataset) <= max(MOST_CANDIDATES, MOST_CANDIDATES * unseen / per_step)

    def _seen_from(self, cursor: int) -> int:
        """Returns how many samples in a row, from a cursor on, are known to have been seen in whole or in part."""
        (text, number), seq_len = self.dataset.locate(self.order.sample_at(cursor)), self.order.seq_len
        tokens, fingerprint = range(number * seq_len, (number + 1) * seq_len), self.dataset.texts[text].fingerprint
        end = next(filter(None, (each.seen_until(fingerprint, tokens) for each in self._earlier[text])), None)
        if end is None:
            return 0
        return 1 if self.order.key else min(-(-end // seq_len), self.dataset.counts[text]) - number


def _orders_of_this_epoch(orders: Sequence[Order], fingerprint: str) -> Iterator[Order]:
    """Yields, from the newest back, the orders that have read a text during its present epoch."""
    for order in reversed(orders):
        if order.has(fingerprint):
            yield order
            if not order.is_avoiding:
                return
