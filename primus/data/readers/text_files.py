"""Turns a file's bytes into text, whatever its compression and encoding."""

import gzip
import io
import json
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from primus.errors import Refusal

MAX_DOCUMENT_CHARS = 16_000_000
"""The limit on a JSON record or a table's cell, which must fit in memory at once. Plain text has no limit."""

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_HEAD_BYTES = 512
# A decoder fails a whole buffer at a time. Bad bytes are escaped as surrogates, so that their line can be told.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_HAS_NUL = "there is a NUL character, as in a binary file. Remove it, or save the file as UTF-8 text."
_NOT_UNICODE = "this is not UTF-8 or UTF-16 text. Save it as UTF-8, as `iconv -f cp1252 -t utf-8` does."


@dataclass(frozen=True)
class Reading:
    """A file that is open for one pass."""

    path: Path
    file: io.BufferedReader
    column: str | None
    """The column that holds the text, as `data.field` names it."""
    remarks: list[str] = field(default_factory=list)
    """What the reader decided by itself, such as where the header is. The user is shown these."""

    def bytes_read(self) -> int:
        # A reader closes the file once it has it all, which may be before its last document.
        return self.path.stat().st_size if self.file.closed else self.file.tell()


class TextStream:
    """A file's decoded text, with `\\n` for every line ending. It refuses bytes that are not text."""

    def __init__(self, reading: Reading) -> None:
        stream = decompressed(reading.file)
        self._text = io.TextIOWrapper(stream, encoding_of(stream.peek(_HEAD_BYTES)), errors="surrogateescape")
        self._path = reading.path
        self.line = 1
        """The number of the line that is read next."""

    def read(self, size: int) -> str:
        return self._checked(self._text.read, size)

    def readline(self, size: int | None = None) -> str:
        """Returns the next line. With `size`, a longer line comes in several parts."""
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
        # Files joined with `cat` have byte-order marks in the middle too. Reading only a mark is not the file's end.
        return text.replace("\ufeff", "") or (text and self.read(1))


def encoding_of(content: bytes) -> str:
    """Returns the encoding of some bytes, by their byte-order mark or else by where most characters have zero bytes.

    `json.detect_encoding` judges four bytes at a time, and the majority wins. Detectors that go by statistics take some
    UTF-8 for UTF-16, and so give nonsense.
    """
    votes = [json.detect_encoding(content[start : start + 4]) for start in range(0, len(content), 4)[:128]]
    return votes[0] if votes and votes[0] in _MARKED else statistics.mode(votes or ["utf-8"])


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Returns a stream of the file's decompressed bytes.

    It goes by the content and not by the name, since browsers unpack a download and keep its `.gz`.
    """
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
