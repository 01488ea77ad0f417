"""Reads the text column of CSV, TSV and Parquet files, one row at a time."""

import csv
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from primus.data.columns import document, named_columns, text_column, text_or_only_column
from primus.data.decoding import MAX_DOCUMENT_CHARS, Reading, TextStream, decompressed, too_long
from primus.data.files import format_of
from primus.errors import Refusal

HEADER_WITHIN_LINES = 30
LONGEST_HEADER = 2**16
PARQUET_BATCH_ROWS = 64
NO_SEPARATOR = "\ufeff"  # `TextStream` lets none through.
HOW_TO_QUOTE = 'Put a cell that holds a separator, quote or line break in quotes, and write a " in it as "".'

Rows = Iterator[tuple[str, list[str]]]
"""Each row's place in its file, and its cells."""


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    columns: list[str]


def read_separated(reading: Reading) -> Iterator[str]:
    header, rows = separated_rows(reading, [reading.column])
    if header is None:
        return
    if len(header.columns) == 1:
        reading.remarks.append("the header has one column, so the whole of each row is text")
    index = header.columns.index(text_column(header.columns, reading.column, f"{reading.path}, line {header.line}"))
    for where, row in rows:
        yield document(cell_of(row, index, header, where), where)


def separated_rows(reading: Reading, names: Sequence[str | None]) -> tuple[Header | None, Rows]:
    """The header, which has a column with one of `names`, and the rows below it. An empty file has neither."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARS))
    lines = iter(TextStream(reading).readline, "")
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip() for line in head) and len(head) < HEADER_WITHIN_LINES:
        return None, iter(())
    header = _find_header(reading, head, names)
    if any(line.strip() for line in head[: header.line - 1]):
        reading.remarks.append(f"the header is on line {header.line}, and what is above it is left out")
    rows = _rows(reading, itertools.chain(head[header.line :], lines), header)
    return header, (each for each in rows if each[1] != header.columns)  # Files joined with `cat` repeat it.


def cell_of(row: list[str], index: int, header: Header, where: str) -> str:
    """Empty for a blank row."""
    if not any(cell.strip() for cell in row):
        return ""
    width = len(header.columns)
    if len(row) <= index or any(cell.strip() for cell in row[width:]):
        raise Refusal(f"{where}: this row has {len(row)} cells and the header {width}. {HOW_TO_QUOTE}")
    return row[index]


def _find_header(reading: Reading, head: list[str], names: Sequence[str | None]) -> Header:
    """The first line that names a wanted column, with the separator that makes it do so."""
    separators = "\t,;|" if format_of(reading.path) == ".tsv" else ",;\t|"
    candidates = [
        Header(number, separator, next(csv.reader([line[:LONGEST_HEADER]], delimiter=separator), []))
        for number, line in enumerate(head, 1)
        for separator in separators
    ]
    for header in candidates:
        # A line further down that holds a number is a row of data, in which the name is a value.
        is_data = header.line > 1 and any(cell.strip().isdigit() for cell in header.columns)
        if any(named_columns(header.columns, name) for name in names) and not is_data:
            return header
    return _likeliest_header(candidates)  # for the caller to say what it lacks


def _likeliest_header(candidates: list[Header]) -> Header:
    """The first line with several cells, which a title rarely has; or else the first with any."""
    return max(candidates, key=lambda header: min(2, sum(bool(cell.strip()) for cell in header.columns)))


def _rows(reading: Reading, lines: Iterator[str], header: Header) -> Rows:
    # Where the header has a space after each separator, so do the rows, and it is not part of the text.
    spaced = len(header.columns) > 1 and all(column.startswith(" ") for column in header.columns[1:])
    # With one column nothing tells which separator the writer had, and so which it left unquoted.
    separator = header.separator if len(header.columns) > 1 else NO_SEPARATOR
    rows = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    while True:
        where = f"{reading.path}, line {header.line + rows.line_num + 1}"
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(where) from None
            raise Refusal(f"{where}: the quotes of this row do not pair up. {HOW_TO_QUOTE}") from None
        if row:
            yield where, row


def read_parquet(reading: Reading) -> Iterator[str]:
    stream = decompressed(reading.file)
    if stream is reading.file:
        yield from _parquet_column(reading, stream)
        return
    with tempfile.TemporaryFile() as unpacked:  # Parquet is read from its end, which needs seeking.
        shutil.copyfileobj(stream, unpacked)
        yield from _parquet_column(reading, unpacked)


def _parquet_column(reading: Reading, file: IO[bytes]) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Buffered, or a whole row group would be in memory at once.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns = table.schema_arrow.names
        column = text_or_only_column(columns, reading.column, str(reading.path), reading.remarks)
        batches = table.iter_batches(PARQUET_BATCH_ROWS, columns=[column], use_threads=False)
        values = (value for batch in batches for value in batch.column(0).to_pylist())
        for row, value in enumerate(values, 1):
            text = value.decode() if isinstance(value, bytes) else value
            yield document(text, f"{reading.path}, row {row}")
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise Refusal(
            f"{reading.path} is not a whole Parquet file of UTF-8 text ({error}). Copy or download it again."
        ) from None
