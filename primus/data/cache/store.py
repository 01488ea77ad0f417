"""Writes and checks the folders of the token cache.

A folder appears only once it is complete, and has a checksum for each block.
"""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from primus.config.places import user_cache
from primus.config.schema.data import Data
from primus.data.readers.lookups import looked_up_once
from primus.data.readers.token_ids import Tokens
from primus.errors import Refusal, RunFailure
from primus.io.files import atomic_file, atomic_folder, flush_to_disk, write_json

FORMAT_VERSION = 1
"""The version of a folder's layout.

A change to the tokens that files give needs a new `data.reader_version` instead.
"""
IN_PARTS = 2
"""The format version of a folder that has no tokens itself, only an index that lists folders under `PARTS`."""
PARTS = "parts"
TOKENS = "tokens.bin"
INDEX = "index.json"
CHECKSUMS = "blocks.crc32"
USED = "used"
"""The name of an empty file in a folder that a run has read. Pruning spares folders without it, which await a run."""
MADE_OF = "made_of"
"""The key, in an index's details, of the parts that were copied into the folder's tokens."""
BLOCK_BYTES = 2**14
_SPOT_CHECKS = 8


@dataclass(frozen=True)
class Index:
    """The contents of `index.json`."""

    format_version: int
    source: str
    tokenizer: str
    dtype: str
    tokens: int
    documents: int
    sha256: str
    notes: list[str]
    details: dict[str, Any] = field(default_factory=dict)


def folder_named(data: Data, key: object) -> Path:
    """Returns the folder for a key. The key is JSON, and must hold all that decides the tokens."""
    return Path(data.cache_dir or user_cache() / "tokens") / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def joined_hash(hashes: Iterable[str]) -> str:
    """Returns one hash of several hashes, in their order. Checkpoints and indexes store it, so it must not change."""
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def read_index(folder: Path) -> Index | None:
    """Returns a folder's index, or None if the folder is missing, of an unknown format or of the wrong size."""
    try:
        index = Index(**json.loads((folder / INDEX).read_bytes()))
        if index.format_version == IN_PARTS and index.details.get(PARTS):
            return index
        has_its_size = (folder / TOKENS).stat().st_size == index.tokens * np.dtype(index.dtype).itemsize
    except (OSError, ValueError, TypeError):
        return None
    return index if has_its_size and index.format_version == FORMAT_VERSION else None


def is_present(folder: Path) -> bool:
    """Returns whether a folder has its full size and its checksums, which are removed when damage is found."""
    return bool(read_index(folder)) and (folder / CHECKSUMS).exists()


@looked_up_once
def intact_index(folder: Path) -> Index | None:
    """Returns a folder's index if the folder passes a spot check, and otherwise None.

    The cost of the check does not grow with the size of the files. A read-only folder without checksums is trusted.
    """
    index = read_index(folder)
    if index is None or not index.tokens:
        return index
    if index.format_version == IN_PARTS:
        return index if all(is_present(folder.parent / PARTS / name) for name, _ in index.details[PARTS]) else None
    blocks = Blocks(folder, map_tokens(folder, index))
    return index if blocks.seem_whole() or not (blocks.can_check or os.access(folder, os.W_OK)) else None


def parts_listed(folder: Path, index: Index) -> list[Path]:
    """Returns the folders of the parts that a source's folder lists or was copied from."""
    names = [*(name for name, _ in index.details.get(PARTS, ())), *index.details.get(MADE_OF, ())]
    return [folder.parent / PARTS / name for name in names]


def mark_used(folder: Path) -> None:
    """Marks a folder and its parts as read by a run, so that pruning may remove them once those runs are gone."""
    if not (folder / USED).exists() and (index := read_index(folder)):
        for each in (*parts_listed(folder, index), folder):
            with contextlib.suppress(OSError):  # the folder may be another user's
                (each / USED).touch()


def keep_for_a_run(folders: Iterable[Path | str]) -> None:
    """Removes the folders' `USED` marks, so that pruning spares them for a run that is still to start."""
    for folder in folders:
        with contextlib.suppress(OSError):
            Path(folder, USED).unlink()


def map_tokens(folder: Path, index: Index) -> Tokens:
    return np.memmap(folder / TOKENS, np.dtype(index.dtype), mode="r")


def build_once(folder: Path, write: Callable[[Path], Index]) -> Index:
    """Returns a folder's index, after building the folder if it is missing or damaged.

    `write` puts the tokens into a draft of the folder. If another job is building the same folder, this waits for it.
    """
    from filelock import FileLock

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            return intact_index(folder) or _verified(folder) or _build_alone(folder, write)
    except OSError as error:
        raise Refusal(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}. "
            "Set data.cache_dir to a writable folder with room for it."
        ) from None


def _verified(folder: Path) -> Index | None:
    """Hashes all of a folder whose checksums are missing or in doubt.

    If it is intact, writes them and returns its index.
    """
    index = read_index(folder)
    is_one_file = index and index.format_version == FORMAT_VERSION
    return index if index and is_one_file and write_checksums(folder / TOKENS, index.sha256) else None


def _build_alone(folder: Path, write: Callable[[Path], Index]) -> Index:
    """Builds a folder anew. The caller holds its lock."""
    # Drafts of parts have a folder to themselves, so that finding abandoned ones need not list every finished part.
    drafts = folder.parent / "drafts" if folder.parent.name == PARTS else folder.parent
    for damaged_or_abandoned in (folder, *drafts.glob(f"{folder.name}.partial-*")):
        shutil.rmtree(damaged_or_abandoned, ignore_errors=True)
    # The draft's name is unique, so that no two jobs write one file even where locks do not reach across nodes.
    with atomic_folder(folder, draft=drafts / f"{folder.name}.partial-{uuid.uuid4().hex}") as draft:
        index = write(draft)
        write_json(draft / INDEX, vars(index))
    return index


def write_tokens(folder: Path, runs: Iterable[Tokens], dtype: str) -> tuple[int, str]:
    """Writes tokens and their checksums into a folder, and returns the number of tokens and their SHA-256."""
    digest, count = hashlib.sha256(), 0
    with (folder / TOKENS).open("wb") as file:
        for tokens in runs:
            stored = tokens.astype(dtype).tobytes()
            file.write(stored)
            digest.update(stored)
            count += len(tokens)
    flush_to_disk(folder / TOKENS)
    write_checksums(folder / TOKENS, digest.hexdigest())
    return count, digest.hexdigest()


def unreadable_cache(folder: Path, error: Exception) -> RunFailure:
    return RunFailure(f"the token cache {folder} cannot be read ({error}). Resume, and it is tokenised again.")


def write_checksums(tokens: Path, sha256: str) -> bool:
    """Writes the checksum of each block of a file of tokens, if the file has that hash, and returns whether it has."""
    digest = hashlib.sha256()
    with contextlib.suppress(_WrongHash), atomic_file(tokens.with_name(CHECKSUMS), flush=False) as draft:
        with draft.open("wb") as checksums, tokens.open("rb", buffering=2**22) as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
                checksums.write(zlib.crc32(block).to_bytes(4, "little"))
        if digest.hexdigest() != sha256:
            raise _WrongHash
    return digest.hexdigest() == sha256


class _WrongHash(Exception):
    """The tokens are not those that were hashed, so the draft of their checksums must be dropped."""


class Blocks:
    """The checksums of one folder's memory-mapped tokens, by which each block is checked as it is read."""

    def __init__(self, folder: Path, tokens: Tokens) -> None:
        self._file, self._bytes = folder / CHECKSUMS, tokens.view(np.uint8)
        self._count = -(-len(self._bytes) // BLOCK_BYTES)
        try:
            self._checksums: Tokens | None = np.memmap(self._file, "<u4", mode="r", shape=self._count)
        except (OSError, ValueError):
            self._checksums = None

    @property
    def can_check(self) -> bool:
        return self._checksums is not None

    def seem_whole(self) -> bool:
        """Checks a few blocks, spread from the first to the last."""
        return self.can_check and all(map(self._is_whole, np.linspace(0, self._count - 1, _SPOT_CHECKS, dtype=int)))

    def checked(self, view: Tokens) -> Tokens:
        """Returns a view of the mapped tokens, after checking every block that it touches."""
        start = view.ctypes.data - self._bytes.ctypes.data
        for block in range(start // BLOCK_BYTES, (start + view.nbytes - 1) // BLOCK_BYTES + 1):
            if not self._is_whole(block):
                raise self._damaged(block)
        return view

    def _is_whole(self, block: int) -> bool:
        content = self._bytes[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]
        return self._checksums is None or zlib.crc32(content.data) == self._checksums[block]

    def _damaged(self, block: int) -> RunFailure:
        try:
            self._file.unlink(missing_ok=True)  # without checksums, the next start checks the whole cache
            way_out = "Resume, and the text is tokenised again"
        except OSError:
            way_out = "Remove that folder, or set another data.cache_dir, and resume"
        return RunFailure(
            f"the token cache {self._file.parent} is damaged near byte {block * BLOCK_BYTES:,}. {way_out}."
        )
