"""Reads Megatron's indexed datasets in place.

`PREFIX.bin` holds the sequences end to end. `PREFIX.idx` holds a header, each sequence's length (int32) and byte offset
(int64), and then each document's first sequence (int64), with the number of sequences last.
"""

import bisect
import hashlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from primus.data.readers.discovery import Source
from primus.data.readers.files import unreadable
from primus.data.readers.lookups import looked_up_once
from primus.data.readers.token_ids import DOCUMENT_START, Tokens
from primus.errors import Refusal, RunFailure

_MAGIC, HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# These decide the fingerprint by which a checkpoint knows a file, so other values would not resume existing runs.
_WINDOWS, _WINDOW_TOKENS = 16, 4096
CHECKED_TOKENS = 2**25
"""How many ids of each path a launch checks against the vocabulary."""
_CHECKED_AT_ONCE = 2**20


@dataclass(frozen=True)
class IndexedShard:
    """A `.bin` file with what the header of its index says about it."""

    file: Path
    dtype: str
    tokens: int
    sequences: int
    documents: int
    fingerprint: str = ""
    """A hash of the file's counts and of a sample of its ids."""
    vocab_size: int = DOCUMENT_START
    marks_documents: bool = False
    """Whether the first token of each document is read with the bit `DOCUMENT_START`."""

    def open(self) -> Callable[[int, int], Tokens]:
        """Maps the files, and returns a function that reads a range of ids and checks them against the vocabulary."""
        try:
            stored = np.memmap(self.file, self.dtype, mode="r", shape=self.tokens)
            index = np.memmap(self.file.with_suffix(".idx"), "<i8", "r", *self._offsets_and_documents())
        except (OSError, ValueError) as error:
            raise RunFailure(f"{self.file} can no longer be read ({error}). Put it back, and resume.") from None

        def first_token(document: int) -> int:
            sequence = index[self.sequences + document]
            return int(index[sequence]) // stored.itemsize if sequence < self.sequences else self.tokens

        def read(start: int, stop: int) -> Tokens:
            if len(outside := np.flatnonzero(((ids := stored[start:stop]) < 0) | (ids >= np.int64(self.vocab_size)))):
                raise RunFailure(
                    f"{self.file}, token {start + outside[0]:,}: the id {ids[outside[0]]:,} is not in the model's "
                    f"vocabulary of {self.vocab_size:,}. Mend the file, and branch from the last checkpoint."
                )
            tokens = ids.astype(np.uint32)
            if self.marks_documents:  # numpy's own search would copy the index, which is not aligned
                first, last = (bisect.bisect_left(range(self.documents), at, key=first_token) for at in (start, stop))
                tokens[[first_token(each) - start for each in range(first, last)]] |= DOCUMENT_START
            return tokens

        return read

    def windows(self, count: int, size: int) -> Iterator[tuple[int, Tokens]]:
        """Yields the start and the ids of `count` windows of `size` tokens, spread evenly over the file.

        If that many windows would cover the file, it yields all of the file once.
        """
        spread = (number * (self.tokens - size) // max(count - 1, 1) for number in range(count))
        with self.file.open("rb") as file:
            for start in range(0, self.tokens, size) if self.tokens <= count * size else spread:
                file.seek(start * (width := np.dtype(self.dtype).itemsize))
                yield start, np.frombuffer(file.read(size * width), self.dtype)

    def _offsets_and_documents(self) -> tuple[int, int]:
        """Returns the byte at which the index's last two tables start, and how many numbers are read from them."""
        return HEADER.size + 4 * self.sequences, self.sequences + self.documents


@looked_up_once
def indexed_shards(source: Source) -> tuple[IndexedShard, ...]:
    try:
        return tuple(map(_with_fingerprint, map(read_header, source.files)))
    except OSError as error:
        raise unreadable(error.filename or source.path, error) from None


def highest_sampled(source: Source) -> tuple[int, str]:
    """Returns the highest id in a sample of `CHECKED_TOKENS` ids, or the first negative one, and its place."""
    shards, highest = indexed_shards(source), (0, "")
    per_shard = max(CHECKED_TOKENS // len(shards), _WINDOW_TOKENS)
    for shard in shards:
        for start, ids in shard.windows(-(-per_shard // _CHECKED_AT_ONCE), min(per_shard, _CHECKED_AT_ONCE)):
            at = int(ids.argmin() if ids.min() < 0 else ids.argmax())
            if (found := (int(ids[at]), f"{shard.file}, token {start + at:,}"))[0] < 0:
                return found
            highest = max(highest, found)
    return highest


def read_header(file: Path) -> IndexedShard:
    """Returns the shard that a `.bin` file's index describes. It refuses files whose sizes do not match."""
    index = file.with_suffix(".idx")
    with index.open("rb") as stream:
        magic, version, code, sequences, documents = HEADER.unpack(stream.read(HEADER.size).ljust(HEADER.size))
        if (magic, version) != (_MAGIC, 1):
            raise Refusal(f"{index} is not a Megatron index of version 1. Write it with Megatron's preprocess_data.py.")
        if code not in _DTYPES:
            raise Refusal(f"{file} holds no integers (its type's code is {code}). Give a dataset of token ids.")
        if index.stat().st_size < HEADER.size + 12 * sequences + 8 * documents:
            raise Refusal(f"{index} is cut short. Copy it again.")
        size, width = 0, np.dtype(_DTYPES[code]).itemsize
        if sequences:
            stream.seek(HEADER.size + 4 * (sequences - 1))
            size = width * int.from_bytes(stream.read(4), "little")
            stream.seek(HEADER.size + 12 * sequences - 8)
            size += int.from_bytes(stream.read(8), "little")
    if (found := file.stat().st_size) != size:
        raise Refusal(f"{file} has {found:,} bytes, and its index describes {size:,}. Copy both files again.")
    return IndexedShard(file, _DTYPES[code], size // width, sequences, max(documents - 1, 0))


def _with_fingerprint(shard: IndexedShard) -> IndexedShard:
    digest = hashlib.sha256(f"{shard.tokens} {shard.documents}".encode())
    for _, ids in shard.windows(_WINDOWS, _WINDOW_TOKENS):
        digest.update(ids.astype("<u4").tobytes())
    return replace(shard, fingerprint=digest.hexdigest())
