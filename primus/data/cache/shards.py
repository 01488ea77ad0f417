"""Reads several files of token ids as one sequence. A file is opened only when it is first read."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from primus.data.cache.store import TOKENS, Blocks, unreadable_cache
from primus.data.readers.token_ids import Tokens

_OPEN_SHARDS = 8


Reader = Callable[[int, int], Tokens]
"""A function from a start and a stop to the tokens between. Known starts of documents have the bit `DOCUMENT_START`."""


class Shard(Protocol):
    """A file of token ids."""

    @property
    def tokens(self) -> int: ...

    def open(self) -> Reader: ...


class CachedShard(NamedTuple):
    """A `Shard` that is the first `tokens` ids of a folder of the token cache."""

    folder: Path
    dtype: str
    tokens: int

    def open(self) -> Reader:
        try:
            tokens = np.memmap(self.folder / TOKENS, np.dtype(self.dtype), mode="r")
        except (OSError, ValueError) as error:
            raise unreadable_cache(self.folder, error) from None
        blocks = Blocks(self.folder, tokens)
        return lambda start, stop: blocks.checked(tokens[start:stop])


class Concatenation:
    """Shards end to end. Only the few that were read last stay open."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = [each for each in shards if each.tokens]
        self._starts = [0, *itertools.accumulate(each.tokens for each in self.shards)]
        self._reader = functools.lru_cache(_OPEN_SHARDS)(lambda number: self.shards[number].open())

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> Tokens:
        runs = []
        for number in range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)):
            first, last = self._starts[number : number + 2]
            runs.append(self._reader(number)(max(start, first) - first, min(stop, last) - first))
        return np.concatenate(runs, dtype=np.uint32)
