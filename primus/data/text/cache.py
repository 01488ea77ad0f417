"""The token cache: a folder for each source that appears only once it is whole, with a checksum for each block."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from primus.config.places import user_cache
from primus.config.schema.training import Data
from primus.data.documents import Piece, open_reading, read_pieces
from primus.data.files import Source, format_of, stamp
from primus.data.loaders import Tokens
from primus.data.tokenizer import encode_documents, tokenizer_fingerprint, tokenizer_of
from primus.errors import Refusal, RunFailure

FORMAT_VERSION = 1
"""Raised whenever the layout changes. Other tokens from the same files are another `data.reader_version`."""
TOKENS = "tokens.bin"
INDEX = "index.json"
_SERVES_VERSION_2 = "also-reader-version-2"
CHECKSUMS = "blocks.crc32"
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


@dataclass
class Tally:
    """What a pass over a source's files has met so far."""

    bytes_read: int = 0
    documents: int = 0
    empty_rows: int = 0
    files_by_remark: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def notes(self, source: Source) -> list[str]:
        notes = [
            f"{files[0]}{f' and {len(files) - 1} more' if files[1:] else ''}: {remark}."
            for remark, files in self.files_by_remark.items()
        ]
        if self.empty_rows:
            notes.append(f"{source}: rows with no text are left out ({self.empty_rows:,}).")
        return notes


def cache_folder(data: Data, source: Source) -> Path:
    """Named for all that decides the tokens, so that any change leads to another folder."""
    first, second = _folders(data, source)
    return first if data.reader_version == 1 or (first / _SERVES_VERSION_2).exists() else second


def folder_to_use(data: Data, source: Source) -> Path:
    """`cache_folder`, once a cache of reader version 1 has had its chance to serve."""
    folder = cache_folder(data, source)
    if data.reader_version == 1 or folder.exists():
        return folder
    _adopt_earlier(data, source)
    return cache_folder(data, source)


def _folders(data: Data, source: Source) -> list[Path]:
    """For each reader version."""
    key = [FORMAT_VERSION, tokenizer_fingerprint(data.tokenizer), data.field, *map(stamp, source.files)]
    root = Path(data.cache_dir or user_cache() / "tokens")
    return [root / hashlib.sha256(json.dumps(each).encode()).hexdigest()[:32] for each in (key, [*key, 2])]


def _adopt_earlier(data: Data, source: Source) -> None:
    """Lets a cache of reader version 1 serve version 2, where that would give the same tokens."""
    earlier = replace(data, reader_version=1)
    folder = cache_folder(earlier, source)
    if not (index := read_index(folder)) or any(format_of(file) in (".csv", ".tsv") for file in source.files):
        return
    tokenizer = tokenizer_of(data)
    if tokenizer.opening != tokenizer_of(earlier).opening:
        return
    tokens, markers, step = map_tokens(folder, index), [tokenizer.eos_id, *tokenizer.opening], 2**22
    # Each document got one of each marker, so any more were in the text.
    found = sum(int(np.isin(tokens[at : at + step], markers).sum()) for at in range(0, len(tokens), step))
    if found == index.documents * len(markers):
        with contextlib.suppress(OSError):
            (folder / _SERVES_VERSION_2).touch()


def read_index(folder: Path) -> Index | None:
    """None for a cache that is missing or damaged."""
    try:
        index = Index(**json.loads((folder / INDEX).read_bytes()))
        whole = (folder / TOKENS).stat().st_size == index.tokens * np.dtype(index.dtype).itemsize
    except (OSError, ValueError, TypeError):
        return None
    return index if whole and index.format_version == FORMAT_VERSION else None


def whole_index(folder: Path) -> Index | None:
    """None unless the cache is there and passes a spot check, whose cost is the same at any size."""
    index = read_index(folder)
    if index is None:
        return None
    blocks = Blocks(folder, map_tokens(folder, index))
    return index if blocks.seem_whole() or not (blocks.can_check or os.access(folder, os.W_OK)) else None


def map_tokens(folder: Path, index: Index) -> Tokens:
    return np.memmap(folder / TOKENS, np.dtype(index.dtype), mode="r")


def build(data: Data, source: Source, folder: Path, on_bytes_read: Callable[[int], None]) -> Index:
    """Tokenises the source, or waits for the job that is doing so."""
    from filelock import FileLock

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            return whole_index(folder) or _verified(folder) or _build_alone(data, source, folder, on_bytes_read)
    except OSError as error:
        raise Refusal(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}. "
            "Set data.cache_dir to a writable folder with room for it."
        ) from None


def _verified(folder: Path) -> Index | None:
    """Reads all of a cache whose checksums are missing or in doubt, and writes them."""
    index = read_index(folder)
    return index if index and write_checksums(folder / TOKENS, index.sha256) else None


def _build_alone(data: Data, source: Source, folder: Path, on_bytes_read: Callable[[int], None]) -> Index:
    was_adopted = (folder / _SERVES_VERSION_2).exists()
    for damaged_or_abandoned in (folder, *folder.parent.glob(f"{folder.name}.partial-*")):
        shutil.rmtree(damaged_or_abandoned, ignore_errors=True)
    # A name of its own, so that no two jobs write one file even where locks do not reach across nodes.
    partial = folder.with_suffix(f".partial-{uuid.uuid4().hex}")
    partial.mkdir()
    try:
        index = _write(data, source, partial, on_bytes_read)
        write_checksums(partial / TOKENS, index.sha256)
        if folder not in _folders(data, source):
            raise Refusal(f"{source} changed while it was being tokenised. Start again once it is written.")
        if was_adopted:
            (partial / _SERVES_VERSION_2).touch()
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return index


def _write(data: Data, source: Source, folder: Path, on_bytes_read: Callable[[int], None]) -> Index:
    tokenizer = tokenizer_of(data)
    dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
    tally, digest, count = Tally(), hashlib.sha256(), 0
    on_bytes_read(0)
    with (folder / TOKENS).open("wb") as file:
        for tokens in encode_documents(tokenizer, _pieces(source, data.field, tally)):
            stored = tokens.astype(dtype).tobytes()
            file.write(stored)
            digest.update(stored)
            count += len(tokens)
            on_bytes_read(tally.bytes_read)
        _flush_to_disk(file)
    if not count:
        raise source.holds_no_text()
    index = Index(
        format_version=FORMAT_VERSION,
        source=source.path,
        tokenizer=data.tokenizer,
        dtype=dtype,
        tokens=count,
        documents=tally.documents,
        sha256=digest.hexdigest(),
        notes=tally.notes(source),
    )
    with (folder / INDEX).open("w") as text:
        json.dump(asdict(index), text, indent=2)
        _flush_to_disk(text)
    return index


def _pieces(source: Source, column: str | None, tally: Tally) -> Iterator[Piece]:
    for path in source.files:
        start, documents_before, empty_rows = tally.bytes_read, tally.documents, 0
        with open_reading(path, column) as reading:
            for piece in read_pieces(reading):
                tally.documents += bool(piece.text and not piece.context)
                empty_rows += not piece.text
                tally.bytes_read = max(tally.bytes_read, start + reading.bytes_read())
                yield piece
        tally.bytes_read = start + path.stat().st_size
        if tally.documents == documents_before:
            reading.remarks.append("there is no text in it")
        else:
            tally.empty_rows += empty_rows
        for remark in reading.remarks:
            tally.files_by_remark[remark].append(path)


def _flush_to_disk(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_checksums(tokens: Path, sha256: str) -> bool:
    """Returns false, and writes nothing, if the file is not the one that was hashed."""
    draft, digest = tokens.with_name(f".{uuid.uuid4().hex}"), hashlib.sha256()
    try:
        with draft.open("wb") as checksums, tokens.open("rb", buffering=2**22) as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
                checksums.write(zlib.crc32(block).to_bytes(4, "little"))
        if digest.hexdigest() == sha256:
            draft.replace(tokens.with_name(CHECKSUMS))
    finally:
        draft.unlink(missing_ok=True)
    return digest.hexdigest() == sha256


class Blocks:
    """Checks views of one cache's mapped tokens."""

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
        """By a few blocks, spread from the first to the last."""
        return self.can_check and all(map(self._is_whole, np.linspace(0, self._count - 1, _SPOT_CHECKS, dtype=int)))

    def checked(self, view: Tokens) -> Tokens:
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
            self._file.unlink(missing_ok=True)  # without them, the next start checks the whole cache
            way_out = "Resume, and the text is tokenised again"
        except OSError:
            way_out = "Remove that folder, or set another data.cache_dir, and resume"
        return RunFailure(
            f"the token cache {self._file.parent} is damaged near byte {block * BLOCK_BYTES:,}. {way_out}."
        )
