"""Tokenises a source of text into its folder of the token cache."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from primus.config.schema.training import Data
from primus.data.documents import Piece, open_reading, read_pieces
from primus.data.files import Source, format_of, stamp
from primus.data.loaders import Tokens
from primus.data.token_store import (
    FORMAT_VERSION,
    Index,
    build_once,
    folder_named,
    map_tokens,
    read_index,
    write_tokens,
)
from primus.data.tokenizer import encode_documents, tokenizer_fingerprint, tokenizer_of

_SERVES_VERSION_2 = "also-reader-version-2"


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
    return [folder_named(data, key), folder_named(data, [*key, 2])]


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


def build(data: Data, source: Source, folder: Path, on_bytes_read: Callable[[int], None]) -> Index:
    was_adopted = (folder / _SERVES_VERSION_2).exists()

    def write(draft: Path) -> Index:
        index = _write(data, source, draft, on_bytes_read)
        if folder not in _folders(data, source):
            raise source.changed_meanwhile()
        if was_adopted:
            (draft / _SERVES_VERSION_2).touch()
        return index

    return build_once(folder, write)


def _write(data: Data, source: Source, folder: Path, on_bytes_read: Callable[[int], None]) -> Index:
    tokenizer, tally = tokenizer_of(data), Tally()
    dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"

    def reported() -> Iterator[Tokens]:
        on_bytes_read(0)
        for tokens in encode_documents(tokenizer, _pieces(source, data.field, tally)):
            yield tokens
            on_bytes_read(tally.bytes_read)

    count, sha256 = write_tokens(folder, reported(), dtype)
    if not count:
        raise source.holds_no_text()
    notes = tally.notes(source)
    return Index(FORMAT_VERSION, source.path, data.tokenizer, dtype, count, tally.documents, sha256, notes)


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
