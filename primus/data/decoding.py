"""Turns a file's bytes into text, whatever its compression, Unicode encoding and line endings."""

import codecs
import gzip
import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from primus.errors import Refusal

MAX_DOCUMENT_CHARS = 16_000_000
"""The limit on a JSON record or a table's cell, which must be in memory whole. Plain text has none."""

GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # The second opens pzstd's files.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, which it starts with.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

# A decoder fails a whole buffer at a time. Marking the bad bytes lets the reader tell their line.
MARK_BAD_BYTES = "primus.mark"
codecs.register_error(MARK_BAD_BYTES, lambda error: ("\udcff", getattr(error, "end")))  # noqa: B009
NOT_TEXT_BECAUSE = {
    "\0": "there is a NUL character, as in a binary file. Remove it, or save the file as UTF-8 text.",
    "\udcff": "this is not UTF-8 or UTF-16 text. Save it as UTF-8, as `iconv -f cp1252 -t utf-8` does.",
}
NOT_TEXT = re.compile(f"[{''.join(NOT_TEXT_BECAUSE)}]")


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
        encoding = _encoding(stream.peek(512)[:512])
        self._text = io.TextIOWrapper(stream, encoding, errors=MARK_BAD_BYTES)
        self._path = reading.path
        self._line = 1

    def read(self, size: int) -> str:
        return self._checked(self._text.read(size))

    def readline(self) -> str:
        line = self._text.readline(2 * MAX_DOCUMENT_CHARS)
        if len(line) == 2 * MAX_DOCUMENT_CHARS:
            raise too_long(f"{self._path}, line {self._line}")
        return self._checked(line)

    def _checked(self, text: str) -> str:
        if bad := NOT_TEXT.search(text):
            line = self._line + text.count("\n", 0, bad.start())
            raise Refusal(f"{self._path}, line {line}: {NOT_TEXT_BECAUSE[bad[0]]}")
        self._line += text.count("\n")
        # Files joined with `cat` have byte-order marks in the middle too. A lone one is not the end.
        return text.replace("\ufeff", "") or (text and self.read(1))


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Goes by the content and not the name, since browsers unpack a download and keep its `.gz`."""
    magic = file.peek(4)[:4]
    stream: Any
    if magic.startswith(GZIP_MAGIC):
        stream = gzip.GzipFile(fileobj=file)
    elif magic in ZSTD_MAGICS:
        stream = _zstd_stream(file)
    else:
        return file
    return io.BufferedReader(stream)


def too_long(where: str) -> Refusal:
    return Refusal(
        f"{where}: this record is past the limit of {MAX_DOCUMENT_CHARS:,} characters, or is never closed. "
        "Split it into smaller records, or save it as a .txt file, which has no limit."
    )


def _zstd_stream(file: IO[bytes]) -> Any:
    # Arrow reports a file that is cut short, where the zstandard package ends in silence.
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


def _encoding(head: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero bytes of its ASCII characters, all on one side.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
