"""Checks that the three tables of a Megatron index agree with one another."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from primus.data.readers.megatron import HEADER, IndexedShard
from primus.errors import Refusal

_ROWS_AT_ONCE, _FEWEST_ROWS = 2**20, 2**10
_SUSPECT_ZEROS = 8


class Tables:
    """Reads stretches of them. A mapping of the whole file would count as the process's memory."""

    def __init__(self, shard: IndexedShard) -> None:
        self._shard, self.file = shard, shard.file.with_suffix(".idx")

    def lengths(self, rows: range) -> NDArray[np.integer]:
        return self._read(0, "<i4", rows)

    def offsets(self, rows: range) -> NDArray[np.integer]:
        return self._read(4, "<i8", rows)

    def first_sequences(self, rows: range) -> NDArray[np.integer]:
        return self._read(12, "<i8", rows)

    def lengths_and_documents(self) -> Iterator[NDArray[np.integer]]:
        for read, count in ((self.lengths, self._shard.sequences), (self.first_sequences, self._shard.documents)):
            for start in range(0, count, _ROWS_AT_ONCE):
                yield read(range(start, min(start + _ROWS_AT_ONCE, count)))

    def _read(self, bytes_before: int, dtype: str, rows: range) -> NDArray[np.integer]:
        """The tables before it take `bytes_before` for each sequence."""
        start = HEADER.size + bytes_before * self._shard.sequences + rows.start * np.dtype(dtype).itemsize
        return np.fromfile(self.file, dtype, len(rows), offset=start)


def check_indexes(shards: Sequence[IndexedShard], most_rows: int) -> None:
    """Checks them whole if they have no more rows than that, and otherwise stretches spread over each."""
    total = sum(each.sequences for each in shards)
    for shard in shards:
        check_index(shard, min(1.0, most_rows / max(total, 1)))


def check_index(shard: IndexedShard, share: float = 1.0) -> None:
    tables = Tables(shard)
    if problem := _in_sequences(shard, tables, share) or _in_documents(shard, tables, share):
        raise Refusal(f"{tables.file} is damaged: {problem}. Copy it again, or write both files anew.")


def _in_sequences(shard: IndexedShard, tables: Tables, share: float) -> str | None:
    for rows in _stretches(shard.sequences, share):
        sizes, offsets = tables.lengths(rows).astype(np.int64) * np.dtype(shard.dtype).itemsize, tables.offsets(rows)
        if rows.start == 0 and offsets[0]:
            return f"its first sequence starts at byte {offsets[0]:,}"
        if len(wrong := np.flatnonzero(sizes < 0)):
            return f"sequence {rows[wrong[0]]:,} has a negative length"
        if len(wrong := np.flatnonzero(np.diff(offsets) != sizes[:-1])):
            at = wrong[0]
            return (
                f"sequence {rows[at + 1]:,} starts at byte {offsets[at + 1]:,}, and the one before it ends at "
                f"{offsets[at] + sizes[at]:,}"
            )
    return None


def _in_documents(shard: IndexedShard, tables: Tables, share: float) -> str | None:
    if not shard.documents:  # some writers mark none, which matters only to a run that isolates them
        return None
    for rows in _stretches(shard.documents + 1, share):
        firsts = tables.first_sequences(rows)
        is_wrong = (firsts < 0) | (firsts > shard.sequences) | (np.diff(firsts, prepend=firsts[0]) < 0)
        is_wrong[0] |= rows.start == 0 and firsts[0] != 0
        is_wrong[-1] |= rows[-1] == shard.documents and firsts[-1] != shard.sequences
        if len(wrong := np.flatnonzero(is_wrong)):
            return f"entry {rows[wrong[0]]:,} of its table of documents is {firsts[wrong[0]]:,}, which is out of order"
        # A document may be empty. But many, and then one with all their sequences, are a table whose start was zeroed.
        if (zeros := int((firsts == 0).sum())) >= _SUSPECT_ZEROS and firsts[zeros:].min(initial=2**62) >= zeros:
            return "its table of documents starts with a run of zeros"
    return None


def _stretches(count: int, share: float) -> Iterator[range]:
    """Each one reaches into the next, so that no pair of neighbours is missed. The last row is always in one."""
    size = max(int(_ROWS_AT_ONCE * share), _FEWEST_ROWS)
    for start in range(0, count, _ROWS_AT_ONCE):
        yield range(start, min(start + size + 1, count))
        if start + size + 1 < count <= start + _ROWS_AT_ONCE:
            yield range(max(count - _FEWEST_ROWS, 0), count)
