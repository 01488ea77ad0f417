"""Tells whether a large file still has the content that a run began with, and reads it only if it may have changed."""

import contextlib
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from primus.config.places import user_cache
from primus.io.files import stamp_of, write_atomically

_CHUNK_BYTES, _READERS = 2**24, 16
_WORTH_A_LOCK_BYTES = 2**28


class Digest(NamedTuple):
    """A file's size, times and hash at one moment. JSON stores it as a list, which `Digest(*stored)` reads."""

    size: int
    modified_ns: int
    changed_ns: int
    content: str


def digest_of(file: Path) -> Digest:
    """Returns the file's digest, from the user's cache if that knows the file at this size and time.

    Otherwise it reads the whole file. Other processes that want a large file's digest wait for that one reader.
    """
    known = _cache_file(file, stamp := stamp_of(file)[1:])
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # the cache only saves time
            known.parent.mkdir(parents=True, exist_ok=True)
            if stamp[0] > _WORTH_A_LOCK_BYTES:
                stack.enter_context(FileLock(known.with_suffix(".lock")))
            return Digest(*stamp, known.read_text())
        content = _hash(file, stamp[0])
        with contextlib.suppress(OSError):
            write_atomically(known, content)
    return Digest(*stamp, content)


def is_unchanged(file: Path, recorded: Digest) -> bool:
    """Returns whether the file has the recorded content.

    A file that was only moved, copied or touched is unchanged, though it has to be read to show that.
    """
    stamp = stamp_of(file)[1:]
    return stamp == recorded[:3] or (stamp[0] == recorded.size and digest_of(file).content == recorded.content)


def _cache_file(file: Path, stamp: tuple[int, int, int]) -> Path:
    name = hashlib.sha256(os.fsencode(f"{file.resolve()} {stamp}")).hexdigest()
    return user_cache() / "digests" / name[:2] / name


def _hash(file: Path, size: int) -> str:
    """Returns the SHA-256 of the SHA-256s of the file's chunks, which several threads can compute at once."""
    with file.open("rb") as opened, ThreadPoolExecutor(_READERS) as readers:

        def of_chunk(start: int) -> bytes:
            return hashlib.sha256(os.pread(opened.fileno(), _CHUNK_BYTES, start)).digest()

        return hashlib.sha256(b"".join(readers.map(of_chunk, range(0, size, _CHUNK_BYTES)))).hexdigest()
