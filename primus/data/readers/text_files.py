"""Turns a file's bytes into text, whatever its compression and encoding, and finds a record's text column."""

import gzip
import io
import json
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from primus.errors import Refusal, did_you_mean

MAX_DOCUMENT_CHARS = 16_000_000
"""The limit on a JSON record or a table's cell, which must be in memory whole. Plain text has none."""

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_HEAD_BYTES = 512
# A decoder fails a whole buffer at a time. Bad bytes are escaped as surrogates, so that their line can be told.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_HAS_NUL = "there is a NUL character, as in a binary file. Remove it, or save the file as UTF-8 text."
_NOT_UNICODE = "this is not UTF-8 or UTF-16 text. Save it as UTF-8, as `iconv -f cp1252 -t utf-8` does."
MOST_COLUMNS_SHOWN = 20
HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Reading:
    """One pass over one file."""

    path: Path
    file: io.BufferedReader
    column: str | None
    """`data.field`."""
    remarks: list[str] = field(default_factory=list)
    """What the reader decided by itself, for the user to be told."""

    def bytes_read(self) -> int:
        # A reader closes the file once it has it all, which may be before its last document.
        return self.path.stat().st_size if self.file.closed else self.file.tell()


class TextStream:
    """A file's text with `\\n` for every line ending, which refuses what is not text."""

    def __init__(self, reading: Reading) -> None:
        stream = decompressed(reading.file)
        self._text = io.TextIOWrapper(stream, encoding_of(stream.peek(_HEAD_BYTES)), errors="surrogateescape")
        self._path = reading.path
        self.line = 1
        """The one that is read next."""

    def read(self, size: int) -> str:
        return self._checked(self._text.read, size)

    def readline(self, size: int | None = None) -> str:
        """With `size`, a longer line comes in parts."""
        line = self._checked(self._text.readline, size or 2 * MAX_DOCUMENT_CHARS)
        if len(line) == 2 * MAX_DOCUMENT_CHARS:
            raise too_long(f"{self._path}, line {self.line}")
        return line

    def _checked(self, read: Callable[[int], str], size: int) -> str:
        try:
            text = read(size)
        except UnicodeError:  # UTF-16 that is cut short or holds half a character
            raise Refusal(f"{self._path}, line {self.line} or later: {_NOT_UNICODE}") from None
        if bad := _NOT_TEXT.search(text):
            line = self.line + text.count("\n", 0, bad.start())
            raise Refusal(f"{self._path}, line {line}: {_NOT_UNICODE if ord(bad[0]) else _HAS_NUL}")
        self.line += text.count("\n")
        # Files joined with `cat` have byte-order marks in the middle too. A lone one is not the end.
        return text.replace("\ufeff", "") or (text and self.read(1))


def encoding_of(content: bytes) -> str:
    """By a byte-order mark, or else by where the zero bytes of most of its characters are.

    `json` judges four bytes. Detectors that go by statistics take some UTF-8 for UTF-16, and so give nonsense.
    """
    votes = [json.detect_encoding(content[start : start + 4]) for start in range(0, len(content), 4)[:128]]
    return votes[0] if votes and votes[0] in _MARKED else statistics.mode(votes or ["utf-8"])


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Goes by the content and not the name, since browsers unpack a download and keep its `.gz`."""
    import filetype

    unpack = _UNPACKERS.get(filetype.guess_extension(file.peek(_HEAD_BYTES)))
    return io.BufferedReader(unpack(file)) if unpack else file


def too_long(where: str) -> Refusal:
    return Refusal(
        f"{where}: this record is past the limit of {MAX_DOCUMENT_CHARS:,} characters, or is never closed. "
        "Split it into smaller records, or save it as a .txt file, which has no limit."
    )


def _zstd_stream(file: IO[bytes]) -> Any:
    # Arrow reports a file that is cut short, where the zstandard package ends in silence.
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {"gz": gzip.open, "zst": _zstd_stream}


def named_columns(columns: Sequence[str], field: str | None) -> list[str]:
    """Those called `field`, or else `text`, in any letter case. An exact `field` beats the others."""
    if field in columns:
        return [column for column in columns if column == field]
    wanted = (field or "text").strip().casefold()
    return [column for column in columns if column.strip().casefold() == wanted]


def text_column(columns: Sequence[str], field: str | None, where: str) -> str:
    named = named_columns(columns, field)
    if len(named) == 1:
        return named[0]
    if named:
        raise Refusal(
            f"{where}: {len(named)} columns could be the text: {quoted_names(named)}. "
            "Name one exactly with data.field, or rename the others."
        )
    raise no_text_column(columns, field, where)


def text_or_only_column(columns: Sequence[str], field: str | None, where: str, remarks: list[str]) -> str:
    if len(columns) == 1 and not field and not named_columns(columns, field):
        remarks.append(f"the text is taken from the only column, {columns[0]!r}")
        return columns[0]
    return text_column(columns, field, where)


def no_text_column(columns: Sequence[str], field: str | None, where: str) -> Refusal:
    return Refusal(
        f"{where}: there is no column {field or 'text'!r}. The columns are: {quoted_names(columns) or 'none'}. "
        f"Name the one that holds the text with data.field=NAME.{did_you_mean(field or 'text', columns)}"
    )


def document(value: object, where: str) -> str:
    """A cell's text; empty for a null or blank one."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise Refusal(
            f"{where}: the text is not a string but {value!r:.60}. "
            "Make it one, or name a column of strings with data.field."
        )
    if len(value) > MAX_DOCUMENT_CHARS:
        raise too_long(where)
    if half := HALF_A_CHARACTER.search(value):
        raise Refusal(f"{where}: {half[0]!a} is half of a surrogate pair, not a character. Remove it.")
    return "" if value.isspace() else value


def quoted_names(columns: Sequence[str]) -> str:
    shown = ", ".join(f"{column!r:.40}" for column in columns[:MOST_COLUMNS_SHOWN])
    return shown + (", ..." if len(columns) > MOST_COLUMNS_SHOWN else "")
