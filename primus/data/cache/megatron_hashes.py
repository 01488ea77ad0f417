"""Hashes the ids and documents in a pair of Megatron's files, and checks the index on the way.

That reads both files in full, so the hash is remembered for as long as they keep their sizes and times. It does not
depend on how many bytes an id takes.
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
from primus.config.schema.data import Data
from primus.data.cache.store import joined_hash
from primus.data.readers.discovery import Source
from primus.data.readers.files import INDEXED, stamp, unreadable
from primus.data.readers.lookups import looked_up_once
from primus.data.readers.megatron import IndexedShard, read_header
from primus.data.readers.megatron_index import Tables, check_index
from primus.data.versions import rules_of
from primus.io.files import write_atomically

# Checkpoints hold the hash, so another size of chunk would not resume existing runs.
_CHUNK_TOKENS = 2**22
_READERS, _CHUNKS_AT_ONCE = 4, 16


def unhashed_files(data: Data, source: Source) -> list[Path]:
    """Returns the source's `.bin` files for which no hash is remembered."""
    return [file for file in source.files if source.is_indexed and not os.path.exists(_hash_file(data, file))]  # noqa: PTH110


@looked_up_once
def content_hash(data: Data, source: Source) -> str:
    """Returns one hash of all that a source's Megatron files hold."""
    return joined_hash(hash_megatron_file(data, file, lambda _: None) for file in source.files)


def hash_megatron_file(data: Data, file: Path, on_bytes_read: Callable[[int], None]) -> str:
    """Returns the hash of a `.bin` file and its index, and reads them only if it is not remembered."""
    remembered = _hash_file(data, file)
    with contextlib.suppress(OSError):
        return remembered.read_text()
    try:
        shard, digest = read_header(file), hashlib.sha256()
        if rules_of(data).checks_token_files:
            check_index(shard)
        for numbers in Tables(shard).lengths_and_documents():
            digest.update(numbers.tobytes())
        for chunk in _chunk_hashes(shard, on_bytes_read):
            digest.update(chunk)
    except OSError as error:
        raise unreadable(error.filename or file, error) from None
    with contextlib.suppress(OSError):  # remembering the hash only saves time
        remembered.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(remembered, digest.hexdigest())
    return digest.hexdigest()


def _hash_file(data: Data, file: Path) -> Path:
    """Returns the file in which the hash of a `.bin` file is remembered."""
    key = [stamp(file.with_suffix(suffix).resolve()) for suffix in INDEXED]
    name = hashlib.sha256(json.dumps([key, rules_of(data).checks_token_files]).encode()).hexdigest()
    return Path(data.cache_dir or user_cache()) / "digests" / name


def _chunk_hashes(shard: IndexedShard, on_bytes_read: Callable[[int], None]) -> Iterator[bytes]:
    """Yields the hash of each chunk of ids.

    Several chunks are read at once, and holes in a sparse file are not read.
    """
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
