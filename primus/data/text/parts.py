"""Tokenises one part of a source, which is a file or a run of small ones, into a folder of the token cache."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from primus.config.schema.data import Data
from primus.data.cache.store import FORMAT_VERSION, Index, build_once, write_tokens
from primus.data.readers.discovery import Source
from primus.data.readers.documents import Piece, open_reading, read_pieces
from primus.data.readers.files import stamp
from primus.data.readers.token_ids import DOCUMENT_START, Tokens
from primus.data.readers.token_records import highest_id, read_rows
from primus.data.text.encoding import Ends, encode_documents
from primus.data.tokenizer import Tokenizer, tokenizer_of
from primus.data.versions import rules_of
from primus.io.files import Stamp

SMALL_BYTES, FILES_TOGETHER = 2**20, 256
_REPORT_BYTES = 2**19


@dataclass(frozen=True)
class Part:
    """A file, or a run of small files, that is tokenised on its own."""

    source: Source
    """The source, with only this part's files."""
    folder: Path
    """The folder that the part's tokens go to.

    Megatron's files are only hashed, and this is the folder that they lie in.
    """
    bytes: int
    is_whole: bool
    """Whether the part is all of its source, in which case `folder` is the source's."""


@dataclass
class Tally:
    """What was noticed while some files were read, for the notes and the index."""

    empty_rows: int = 0
    files_by_remark: dict[str, list[str]] = field(default_factory=dict)
    highest: tuple[int, str] = (0, "")
    """The highest id and its place, for files that hold token ids."""

    def add(self, other: "Tally") -> None:
        self.empty_rows += other.empty_rows
        self.highest = max(self.highest, (other.highest[0], other.highest[1]))
        for remark, files in other.files_by_remark.items():
            self.files_by_remark.setdefault(remark, []).extend(files)

    def add_file(self, path: Path, documents: int, empty_rows: int, remarks: list[str]) -> None:
        self.empty_rows += empty_rows if documents else 0
        for remark in remarks if documents else [*remarks, "there is no text in it"]:
            self.files_by_remark.setdefault(remark, []).append(str(path))

    def notes(self, source: Source) -> list[str]:
        notes = [
            f"{files[0]}{f' and {len(files) - 1} more' if files[1:] else ''}: {remark}."
            for remark, files in self.files_by_remark.items()
        ]
        if self.empty_rows:
            notes.append(f"{source}: rows with no text are left out ({self.empty_rows:,}).")
        return notes

    def index_details(self) -> dict[str, object]:
        """Returns what the index of a whole source keeps of the tally."""
        return {"highest": self.highest} if self.highest[1] else {}


def grouped(stamps: Sequence[Stamp]) -> list[list[Stamp]]:
    """Groups files into parts. Each file is a part, unless there are many, in which case small neighbours share one.

    A hash of each file's name decides whether its group ends there. So adding, changing or removing a file alters only
    that file's group, and moving the whole source alters none.
    """
    groups: list[list[Stamp]] = []
    is_open, prefix_length = False, len(os.path.commonpath([each.path for each in stamps]))
    for each in stamps:
        is_small = len(stamps) > FILES_TOGETHER and each.size < SMALL_BYTES
        if not (is_open and is_small):
            groups.append([])
        groups[-1].append(each)
        is_open = (
            is_small and zlib.crc32(each.path[prefix_length:].encode(errors="surrogateescape")) % FILES_TOGETHER > 0
        )
    return groups


class PartWriter:
    """A tokeniser of parts, which loads the tokenizer only once."""

    def __init__(self, data: Data) -> None:
        self.data = data

    def build(self, part: Part, on_bytes_read: Callable[[int], None]) -> Index:
        """Returns a part's index, after tokenising the part if its folder is missing or damaged."""
        return build_once(part.folder, lambda draft: self.write(part, draft, on_bytes_read))

    def write(self, part: Part, draft: Path, on_bytes_read: Callable[[int], None]) -> Index:
        """Tokenises a part into `draft` and returns its index. It refuses files that change meanwhile."""
        source, before = part.source, list(map(stamp, part.source.files))
        reading, ends = _PartReader(source.files, self.data), Ends()
        if self.data.kind == "tokens":
            runs, dtype = reading.rows(), "<u4"
        else:
            runs = encode_documents(self._tokenizer, reading.pieces(), ends)
            dtype = "<u2" if self._tokenizer.size <= 2**16 else "<u4"

        def reported() -> Iterator[Tokens]:
            on_bytes_read(last_report := 0)
            for tokens in runs:
                yield tokens
                if reading.bytes_read - last_report >= _REPORT_BYTES:
                    on_bytes_read(last_report := reading.bytes_read)

        count, sha256 = write_tokens(draft, reported(), dtype)
        on_bytes_read(reading.bytes_read)
        if list(map(stamp, source.files)) != before or sum(each.size for each in before) != part.bytes:
            raise source.changed_meanwhile()
        if part.is_whole and not count:
            raise source.holds_no_text()
        tally = reading.tally
        details = tally.index_details() if part.is_whole else {"tally": asdict(tally), "ends": asdict(ends)}
        fields = (source.path, self.data.tokenizer, dtype, count, reading.documents, sha256, tally.notes(source))
        return Index(FORMAT_VERSION, *fields, details)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.data)


@dataclass
class _PartReader:
    """One pass over a part's files, which counts their bytes and documents."""

    files: Sequence[Path]
    data: Data
    bytes_read: int = 0
    documents: int = 0
    tally: Tally = field(default_factory=Tally)

    def pieces(self) -> Iterator[Piece]:
        for path in self.files:
            start, documents, empty_rows = self.bytes_read, 0, 0
            with open_reading(path, self.data.field) as reading:
                for piece in read_pieces(reading):
                    documents += bool(piece.text and not piece.context)
                    empty_rows += not piece.text
                    self.bytes_read = max(self.bytes_read, start + reading.bytes_read())
                    yield piece
            self._end_file(path, start, documents, empty_rows, reading.remarks)

    def rows(self) -> Iterator[Tokens]:
        for path in self.files:
            start, documents, empty_rows, remarks = self.bytes_read, 0, 0, list[str]()
            for row in read_rows(path, self.data, remarks, checks_masks=rules_of(self.data).checks_token_files):
                documents, empty_rows = documents + bool(len(row.ids)), empty_rows + (not len(row.ids))
                self.bytes_read = max(self.bytes_read, start + row.bytes_read)
                self.tally.highest = max(self.tally.highest, highest_id([row]))
                row.ids[:1] |= DOCUMENT_START
                yield row.ids
            self._end_file(path, start, documents, empty_rows, remarks)

    def _end_file(self, path: Path, start: int, documents: int, empty_rows: int, remarks: list[str]) -> None:
        self.bytes_read, self.documents = start + path.stat().st_size, self.documents + documents
        self.tally.add_file(path, documents, empty_rows, remarks)
