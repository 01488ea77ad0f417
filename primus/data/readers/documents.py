"""Reads a file of any format as documents, cut into pieces that are small enough to tokenise."""

import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from primus.data.readers.arrow import read_arrow, read_parquet
from primus.data.readers.files import PLAIN_FORMATS, format_of, unreadable
from primus.data.readers.json_values import read_json
from primus.data.readers.separated import read_separated
from primus.data.readers.text_files import Reading, TextStream
from primus.errors import Refusal

PIECE_CHARS = 2**15
CONTEXT_CHARS = 32
# Tokenizers merge neither across a lone space between words nor across a lone line break before one.
LAST_SAFE_CUT = re.compile(r".*(?:\w(?= \w)|\S\n(?=\w))", re.DOTALL)
LEADING_BLANK_LINES = re.compile(r"\A\s*\n")

RECORD_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_separated,
    ".tsv": read_separated,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
}


class Piece(NamedTuple):
    """A stretch of a document that is short enough to tokenise at once."""

    text: str
    """The piece's text. It is empty for a document that has none."""
    context: str = ""
    """The end of the piece before this one. It is empty where a document starts."""


@contextmanager
def open_reading(path: Path, column: str | None) -> Iterator[Reading]:
    """Opens a file for one pass, in which `column` names the column of text."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise unreadable(path, error) from None
    with file:
        yield Reading(path, file, column)


def read_pieces(reading: Reading) -> Iterator[Piece]:
    """Yields the pieces of each document. A plain file is one document, and so is each record of any other."""
    suffix = format_of(reading.path)
    with explaining_damage(reading):
        if suffix in PLAIN_FORMATS:
            stream = TextStream(reading)
            yield from cut(_trimmed(iter(partial(stream.read, PIECE_CHARS), "")))
        else:
            for text in RECORD_READERS[str(suffix)](reading):
                yield from cut([text])


@contextmanager
def explaining_damage(reading: Reading) -> Iterator[None]:
    """Turns an error in reading or decompressing the file into a refusal that names the file."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(f"{reading.path} is damaged or cut short ({error}). Copy or download it again.") from None


def cut(chunks: Iterable[str]) -> Iterator[Piece]:
    """Yields the pieces of one document. Where they end depends only on the text, not on the chunks that it came in."""
    text = context = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > PIECE_CHARS:
            safe = LAST_SAFE_CUT.match(text, start, start + PIECE_CHARS)
            end = safe.end() if safe else start + PIECE_CHARS
            yield Piece(text[start:end], context)
            start, context = end, text[max(start, end - CONTEXT_CHARS) : end]
        text = text[start:]
    yield Piece(text, context)


def _trimmed(chunks: Iterable[str]) -> Iterator[str]:
    """Yields a text's chunks without leading blank lines or trailing white space, which vary with the editor."""
    blank, started = "", False
    for chunk in chunks:
        if words := chunk.rstrip():
            yield blank + words if started else LEADING_BLANK_LINES.sub("", blank + words)
            blank, started = "", True
        blank += chunk[len(words) :]


def read_lines(path: Path) -> list[str]:
    """Returns a text file's lines, each stripped of white space."""
    with open_reading(path, None) as reading, explaining_damage(reading):
        return [line.strip() for line in iter(TextStream(reading).readline, "")]
