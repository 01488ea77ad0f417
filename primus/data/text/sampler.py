"""The samples of some texts, the order that they are read in, and which of them earlier runs have seen."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self, cast

from primus.data.order import shuffled
from primus.data.text.dataset import Pool
from primus.data.text.position import StoredOrder

MOST_CANDIDATES = 8192
"""How many samples a step may look at to find unseen ones. Every rank looks at them all."""


@dataclass(frozen=True)
class Order:
    """How a pool's samples follow one another, and how far they have been read. It needs none of the files."""

    texts: tuple[tuple[str, int], ...]
    """Each one's fingerprint and samples."""
    seq_len: int
    key: tuple[int, int] | None
    """The seed and the pool's first number in a mix, unless it is not shuffled."""
    cursor: int = 0
    """Counted on through the epochs."""
    avoids_seen: bool = False
    """Whether its first epoch passes over what earlier orders have read."""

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
        return self.avoids_seen and self.cursor < len(self)

    def has(self, fingerprint: str) -> bool:
        return any(fingerprint == each for each, _ in self.texts)

    def is_like(self, other: "Order") -> bool:
        seeds = [each.key and each.key[0] for each in (self, other)]
        return (self.texts, self.seq_len, seeds[0]) == (other.texts, other.seq_len, seeds[1])

    def sample_at(self, cursor: int) -> int:
        epoch, place = divmod(cursor, len(self))
        return shuffled(place, len(self), (*self.key, epoch)) if self.key else place

    def seen_until(self, fingerprint: str, tokens: range) -> int | None:
        """If its present epoch has read any of those tokens of a text: the end of a stretch that it has read."""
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

    def unseen_share(self, seq_len: int) -> float:
        """About what share of the samples of another length its present epoch has not touched."""
        overlapped = (seq_len + self.seq_len - math.gcd(seq_len, self.seq_len)) / self.seq_len if self.key else 1
        return (1 - self.cursor % len(self) / len(self)) ** overlapped


class Stream:
    """A pool, read in an order."""

    def __init__(self, pool: Pool, order: Order, earlier: Sequence[Order] = ()) -> None:
        self.pool, self.order = pool, order
        self._earlier = [list(_in_force(earlier, text.fingerprint)) for text in pool.texts]

    def take(self, count: int) -> Sequence[int]:
        """The cursors of its next samples."""
        order, taken = self.order, list[int]()
        cursor = order.cursor
        while order.avoids_seen and cursor < len(order) and len(taken) < count:
            passed = self._seen_from(cursor)
            taken += [] if passed else [cursor]
            cursor += passed or 1
        rest = range(cursor, cursor + count - len(taken))
        self.order = replace(order, cursor=rest.stop)
        return [*taken, *rest] if taken else rest

    def can_avoid_seen(self, per_step: float) -> bool:
        """Whether a step finds enough unseen samples soon enough."""
        shares = [math.prod(each.unseen_share(self.order.seq_len) for each in own) for own in self._earlier]
        unseen = sum(share * count for share, count in zip(shares, self.pool.counts, strict=True))
        in_file_order = not any(each.key for each in (self.order, *itertools.chain(*self._earlier)))
        return in_file_order or len(self.pool) <= max(MOST_CANDIDATES, MOST_CANDIDATES * unseen / per_step)

    def _seen_from(self, cursor: int) -> int:
        """How many samples from here on are known to have been seen, in whole or in part."""
        (text, number), seq_len = self.pool.locate(self.order.sample_at(cursor)), self.order.seq_len
        tokens, fingerprint = range(number * seq_len, (number + 1) * seq_len), self.pool.texts[text].fingerprint
        end = next(filter(None, (each.seen_until(fingerprint, tokens) for each in self._earlier[text])), None)
        if end is None:
            return 0
        return 1 if self.order.key else min(-(-end // seq_len), self.pool.counts[text]) - number


def _in_force(orders: Sequence[Order], fingerprint: str) -> Iterator[Order]:
    """From the newest back, those that have read in the text's present epoch."""
    for order in reversed(orders):
        if order.has(fingerprint):
            yield order
            if not order.is_avoiding:
                return
