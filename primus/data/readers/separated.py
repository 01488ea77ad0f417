"""Reads CSV and TSV files, and finds their header and separator."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from primus.data.readers.columns import document, named_columns, text_column
from primus.data.readers.files import format_of
from primus.data.readers.text_files import MAX_DOCUMENT_CHARS, Reading, TextStream, too_long
from primus.errors import Refusal

HEADER_WITHIN_LINES = 30
LONGEST_HEADER = 2**16
NO_SEPARATOR = "\ufeff"  # `TextStream` removes this character, so no line has it.
HOW_TO_QUOTE = 'Put a cell that holds a separator, quote or line break in quotes, and write a " in it as "".'
_COLUMN_NAME = re.compile(r"[^\W\d][\w.()%-]{0,39}(:? [\w.()%-]{1,20}){0,2}")

Rows = Iterator[tuple[str, list[str]]]
"""Each row's place in its file, and its cells."""


@dataclass(frozen=True)
class Header:
    """A line of a file, split at a separator. It is the table's header, or a candidate for it."""

    line: int
    separator: str
    columns: list[str]


def read_separated(reading: Reading) -> Iterator[str]:
    """Yields the text of each row."""
    header, rows = separated_rows(reading, [reading.column])
    if header is None:
        return
    if len(header.columns) == 1:
        reading.remarks.append("the header has one column, so the whole of each row is text")
    index = header.columns.index(text_column(header.columns, reading.column, f"{reading.path}, line {header.line}"))
    for where, row in rows:
        yield document(cell_of(row, index, header, where), where)


def separated_rows(reading: Reading, names: Sequence[str | None]) -> tuple[Header | None, Rows]:
    """Returns the header, which has a column with one of `names`, and the rows below it.

    An empty file has no header and no rows.
    """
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
    """Returns one cell of a row, or an empty text for a blank row. It refuses a row that does not fit the header."""
    if not any(cell.strip() for cell in row):
        return ""
    width = len(header.columns)
    if len(row) <= index or any(cell.strip() for cell in row[width:]):
        raise Refusal(f"{where}: this row has {len(row)} cells and the header {width}. {HOW_TO_QUOTE}")
    return row[index]


def _find_header(reading: Reading, head: list[str], names: Sequence[str | None]) -> Header:
    """Returns the first line that names a wanted column, split at the separator that makes it do so."""
    separators = "\t,;|" if format_of(reading.path) == ".tsv" else ",;\t|"
    candidates = [
        Header(number, separator, next(csv.reader([line[:LONGEST_HEADER]], delimiter=separator), []))
        for number, line in enumerate(head, 1)
        for separator in separators
    ]
    for header in candidates:
        named = [column for name in names for column in named_columns(header.columns, name)]
        if named and not _is_row_of_data(header, named[0], candidates):
            return header
    return _likeliest_header(candidates)  # the caller's refusal says which column it lacks


def _is_row_of_data(line: Header, name: str, candidates: list[Header]) -> bool:
    """Returns whether a line is data in which a cell only happens to hold the name of the wanted column."""
    alike = [each for each in candidates if each.separator == line.separator]
    above, below, column = alike[: line.line - 1], alike[line.line :], line.columns.index(name)
    recurs = any(each.columns[column : column + 1] == [name] and each.columns != line.columns for each in below)
    if not any(map(_filled, above)):
        return recurs and not _holds_names(line)
    if any(cell.strip().isdigit() for cell in line.columns):
        return True
    if len(line.columns) == 1 and len(above) > 1 and _filled(above[-1]) and _filled(above[-2]):
        return True
    # An earlier line that is as wide is the header, unless it reads like a title and this line like a header.
    rivals = [each for each in above if _filled(each) >= 2 and _width(each) >= len(line.columns)]
    is_title = [
        not _holds_names(each) or each.columns[1].startswith(" ") or not _filled(alike[each.line]) for each in rivals
    ]
    return bool(rivals) and (recurs or not _holds_names(line) or not all(is_title))


def _filled(line: Header) -> int:
    """Counts a line's cells that are not blank."""
    return sum(bool(cell.strip()) for cell in line.columns)


def _width(line: Header) -> int:
    """Counts a line's cells, without the empty ones at its end with which a spreadsheet pads a title."""
    return max(number for number, cell in enumerate(line.columns, 1) if cell.strip())


def _holds_names(line: Header) -> bool:
    """Returns whether every filled cell of a line looks like the name of a column."""
    return all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in line.columns if cell.strip())


def _likeliest_header(candidates: list[Header]) -> Header:
    """Returns the first line with several cells, which a title rarely has, or else the first line with any."""
    return max(candidates, key=lambda header: min(2, _filled(header)))


def _rows(reading: Reading, lines: Iterator[str], header: Header) -> Rows:
    # Where the header has a space after each separator, so do the rows, and it is not part of the text.
    spaced = len(header.columns) > 1 and all(column.startswith(" ") for column in header.columns[1:])
    # With one column, nothing tells which separator the writer used, and so which characters it left unquoted.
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
        if separator == "\t" and _could_be_several_rows(row, header):
            raise Refusal(
                f"{where}: a quote opens here and closes on line {header.line + rows.line_num}, and each of these "
                "lines could also be a row of its own. Save the file as CSV or JSON Lines, which leave no doubt."
            )
        if row:
            yield where, row


def _could_be_several_rows(row: list[str], header: Header) -> bool:
    """Returns whether each line of a quoted row of a TSV file has as many cells as the header.

    Many programs write TSV with no quoting, in which a quotation mark is only text.
    """
    lines = [line for line in "\t".join(row).split("\n") if line]
    return len(lines) > 1 and all(line.count("\t") == len(header.columns) - 1 for line in lines)
