"""Checks that the three tables of a Megatron index agree with one another."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from primus.data.readers.megatron import HEADER, IndexedShard
from primus.errors import Refusal

_ROWS_AT_ONCE, _FEWEST_ROWS = 2**20, 2**10
_SUSPECT_ZEROS = 8


class Tables:
    """A reader of stretches of an index's tables. Mapping the whole file would count as the process's memory."""

    def __init__(self, shard: IndexedShard) -> None:
        self._shard, self.file = shard, shard.file.with_suffix(".idx")

    def lengths(self, rows: range) -> NDArray[np.integer]:
        return self._read(0, "<i4", rows)

    def offsets(self, rows: range) -> NDArray[np.integer]:
        return self._read(4, "<i8", rows)

    def first_sequences(self, rows: range) -> NDArray[np.integer]:
        return self._read(12, "<i8", rows)

    def lengths_and_documents(self) -> Iterator[NDArray[np.integer]]:
        """Yields all of the table of lengths and then all of the table of documents, in stretches."""
        for read, count in ((self.lengths, self._shard.sequences), (self.first_sequences, self._shard.documents)):
            for start in range(0, count, _ROWS_AT_ONCE):
                yield read(range(start, min(start + _ROWS_AT_ONCE, count)))

    def _read(self, bytes_before: int, dtype: str, rows: range) -> NDArray[np.integer]:
        """Reads rows of one table. The tables before it take `bytes_before` bytes for each sequence."""
        start = HEADER.size + bytes_before * self._shard.sequences + rows.start * np.dtype(dtype).itemsize
        return np.fromfile(self.file, dtype, len(rows), offset=start)


def check_indexes(shards: Sequence[IndexedShard], most_rows: int) -> None:
    """Checks the indexes in full if they have at most `most_rows` rows, and otherwise stretches spread over each."""
    total = sum(each.sequences for each in shards)
    for shard in shards:
        check_index(shard, min(1.0, most_rows / max(total, 1)))


def check_index(shard: IndexedShard, fraction: float = 1.0) -> None:
    """Refuses an index whose tables disagree within the given fraction of its rows."""
    tables = Tables(shard)
    if problem := _problem_in_sequences(shard, tables, fraction) or _problem_in_documents(shard, tables, fraction):
        raise Refusal(f"{tables.file} is damaged: {problem}. Copy it again, or write both files anew.")


def _problem_in_sequences(shard: IndexedShard, tables: Tables, fraction: float) -> str | None:
    for rows in _stretches(shard.sequences, fraction):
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


def _problem_in_documents(shard: IndexedShard, tables: Tables, fraction: float) -> str | None:
    if not shard.documents:  # some writers mark none, which matters only to a run that isolates them
        return None
    for rows in _stretches(shard.documents + 1, fraction):
        firsts = tables.first_sequences(rows)
        is_wrong = (firsts < 0) | (firsts > shard.sequences) | (np.diff(firsts, prepend=firsts[0]) < 0)
        is_wrong[0] |= rows.start == 0 and firsts[0] != 0
        is_wrong[-1] |= rows[-1] == shard.documents and firsts[-1] != shard.sequences
        if len(wrong := np.flatnonzero(is_wrong)):
            return f"entry {rows[wrong[0]]:,} of its table of documents is {firsts[wrong[0]]:,}, which is out of order"
        # A document may be empty. But many empty ones and then one with all their sequences mean a zeroed start.
        if (zeros := int((firsts == 0).sum())) >= _SUSPECT_ZEROS and firsts[zeros:].min(initial=2**62) >= zeros:
            return "its table of documents starts with a run of zeros"
    return None


def _stretches(count: int, fraction: float) -> Iterator[range]:
    """Yields ranges that cover about that fraction of the rows, and always the last row.

    Each range has one row more than its part, so that a full check misses no pair of neighbours.
    """
    size = max(int(_ROWS_AT_ONCE * fraction), _FEWEST_ROWS)
    for start in range(0, count, _ROWS_AT_ONCE):
        yield range(start, min(start + size + 1, count))
        if start + size + 1 < count <= start + _ROWS_AT_ONCE:
            yield range(max(count - _FEWEST_ROWS, 0), count)
