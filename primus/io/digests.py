"""Tells whether a large file still has the content that a run began with, and reads it only if it may not."""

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
    """A file's content at one moment. JSON holds it as a list, from which `Digest(*stored)` makes it again."""

    size: int
    modified_ns: int
    changed_ns: int
    """`cp -p` and `rsync -t` can replace a file and keep its size and mtime, but not its ctime."""
    content: str


def digest_of(file: Path) -> Digest:
    """Reads all of the file, unless the user's cache knows it at this size and time. Others wait for one reader."""
    known = _place(file, stamp := stamp_of(file)[1:])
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
    """A file that was only moved, copied or touched is unchanged, though it has to be read to show that."""
    stamp = stamp_of(file)[1:]
    return stamp == recorded[:3] or (stamp[0] == recorded.size and digest_of(file).content == recorded.content)


def _place(file: Path, stamp: tuple[int, int, int]) -> Path:
    name = hashlib.sha256(os.fsencode(f"{file.resolve()} {stamp}")).hexdigest()
    return user_cache() / "digests" / name[:2] / name


def _hash(file: Path, size: int) -> str:
    """Returns the SHA-256 of its chunks' SHA-256s, which several threads can read and compute at once."""
    with file.open("rb") as opened, ThreadPoolExecutor(_READERS) as readers:

        def of_chunk(start: int) -> bytes:
            return hashlib.sha256(os.pread(opened.fileno(), _CHUNK_BYTES, start)).digest()

        return hashlib.sha256(b"".join(readers.map(of_chunk, range(0, size, _CHUNK_BYTES)))).hexdigest()
