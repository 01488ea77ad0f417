"""The samples of some texts, the order that they are read in, and which of them earlier runs have seen."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from primus.config.schema import Config
from primus.data.cache.prepare import Text, count_samples
from primus.data.loaders import Tokens
from primus.data.order import shuffled
from primus.data.tokenizer import tokenizer_of
from primus.plugins import source_of

MOST_CANDIDATES = 8192
"""How many samples a step may look at to find unseen ones. Every rank looks at them all."""


def document_end(config: Config) -> int | None:
    """The token after which a document starts, where that matters and is known."""
    is_known = config.isolates_documents and source_of(config).knows_tokenizer(config.data)
    return tokenizer_of(config.data).eos_id if is_known else None


class Pool:
    """The samples of some texts, one after another. A sample's last token is the next's first."""

    def __init__(self, config: Config, texts: Sequence[Text], eos_id: int | None, *, held_out: bool = False) -> None:
        self.texts, self._config, self._eos_id = texts, config, eos_id
        self._ranges = [text.held_out if held_out else text.training for text in texts]
        self.counts = [count_samples(each, config.train.seq_len) for each in self._ranges]
        self._starts = [0, *itertools.accumulate(self.counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Tokens:
        (text, number), seq_len = self.locate(index), self._config.train.seq_len
        start, isolated = self._ranges[text][number * seq_len], self._config.isolates_documents
        return self.texts[text].sample(start, start + seq_len + 1, isolated=isolated, eos_id=self._eos_id)

    def locate(self, index: int) -> tuple[int, int]:
        """Which text has the sample, and its number there."""
        text = bisect.bisect_right(self._starts, index) - 1
        return text, index - self._starts[text]

    def spread(self, most: int) -> list[Tokens]:
        """Up to `most` samples, evenly spaced so that they stand for the whole."""
        count = min(most, len(self))
        return [self[number * len(self) // count] for number in range(count)]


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
    def from_json(cls, stored: dict[str, Any]) -> Self:
        tuples: dict[str, Any] = {
            "texts": tuple(map(tuple, stored["texts"])),
            "key": stored["key"] and tuple(stored["key"]),
        }
        return cls(**stored | tuples)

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
