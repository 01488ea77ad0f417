"""Reads a pair of Megatron's files through once: checks the index, and hashes the ids and the documents.

The hash is remembered for as long as both files keep their size and times. It does not depend on the ids' width.
"""

import contextlib
import errno
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from primus.config.places import user_cache
from primus.config.schema.training import Data
from primus.data.cache.store import joined_hash
from primus.data.readers.discovery import Source
from primus.data.readers.files import INDEXED, stamp, unreadable
from primus.data.readers.lookups import looked_up_once
from primus.data.readers.megatron import IndexedShard, described
from primus.data.readers.megatron_index import Tables, check_index
from primus.data.versions import rules_of
from primus.io.files import write_atomically

# Checkpoints hold the hash, so another size of chunk would not resume existing runs.
_CHUNK_TOKENS = 2**22
_READERS, _CHUNKS_AT_ONCE = 4, 16


def unread_files(data: Data, source: Source) -> list[Path]:
    return [file for file in source.files if source.is_indexed and not os.path.exists(_record(data, file))]  # noqa: PTH110


@looked_up_once
def contents_of(data: Data, source: Source) -> str:
    return joined_hash(read_through(data, file, lambda _: None) for file in source.files)


def read_through(data: Data, file: Path, on_bytes_read: Callable[[int], None]) -> str:
    """Returns the hash of a `.bin` file and its index."""
    record = _record(data, file)
    with contextlib.suppress(OSError):
        return record.read_text()
    try:
        shard, digest = described(file), hashlib.sha256()
        if rules_of(data).checks_token_files:
            check_index(shard)
        for numbers in Tables(shard).lengths_and_documents():
            digest.update(numbers.tobytes())
        for chunk in _chunk_hashes(shard, on_bytes_read):
            digest.update(chunk)
    except OSError as error:
        raise unreadable(error.filename or file, error) from None
    with contextlib.suppress(OSError):  # the record only saves time
        record.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record, digest.hexdigest())
    return digest.hexdigest()


def _record(data: Data, file: Path) -> Path:
    key = [stamp(file.with_suffix(suffix).resolve()) for suffix in INDEXED]
    name = hashlib.sha256(json.dumps([key, rules_of(data).checks_token_files]).encode()).hexdigest()
    return Path(data.cache_dir or user_cache()) / "digests" / name


def _chunk_hashes(shard: IndexedShard, on_bytes_read: Callable[[int], None]) -> Iterator[bytes]:
    width = np.dtype(shard.dtype).itemsize
    size, total = _CHUNK_TOKENS * width, shard.tokens * width
    with shard.file.open("rb", buffering=0) as file, ThreadPoolExecutor(_READERS) as readers:

        def of_chunk(start: int) -> bytes:
            ids = np.frombuffer(os.pread(file.fileno(), size, start), shard.dtype)
            return hashlib.sha256(ids.astype("<u4", copy=False).data).digest()

        for start in range(0, total, size * _CHUNKS_AT_ONCE):
            on_bytes_read(start)
            starts = range(start, min(start + size * _CHUNKS_AT_ONCE, total), size)
            if _is_a_hole(file.fileno(), start, starts.stop):
                yield from (_hash_of_zeros(min(size, total - at) // width) for at in starts)
            else:
                yield from readers.map(of_chunk, starts)
    on_bytes_read(total)


def _is_a_hole(descriptor: int, start: int, stop: int) -> bool:
    try:
        return os.lseek(descriptor, start, os.SEEK_DATA) >= stop
    except OSError as error:
        return error.errno == errno.ENXIO


@functools.lru_cache(2)
def _hash_of_zeros(tokens: int) -> bytes:
    return hashlib.sha256(bytes(4 * tokens)).digest()
