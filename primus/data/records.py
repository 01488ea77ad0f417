"""Reads records from JSON, JSON Lines, CSV, Parquet and Arrow files."""

import contextlib
import csv
import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from primus.data.decoding import (
    MAX_DOCUMENT_CHARS,
    Reading,
    TextStream,
    decompressed,
    document,
    named_columns,
    text_column,
    text_or_only_column,
    too_long,
)
from primus.data.files import format_of
from primus.errors import Refusal

HEADER_WITHIN_LINES = 30
LONGEST_HEADER = 2**16
PARQUET_BATCH_ROWS = 64
NO_SEPARATOR = "\ufeff"  # `TextStream` lets none through.
HOW_TO_QUOTE = 'Put a cell that holds a separator, quote or line break in quotes, and write a " in it as "".'
_COLUMN_NAME = re.compile(r"[^\W\d][\w.()%-]{0,39}(:? [\w.()%-]{1,20}){0,2}")

Rows = Iterator[tuple[str, list[str]]]
"""Each row's place in its file, and its cells."""
READ_CHARS = 2**20


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    columns: list[str]


def whole_records(reading: Reading, names: Sequence[str]) -> Iterator[tuple[str, object]]:
    """Each record with all its columns, and its place. A header has a column with one of `names`."""
    suffix = format_of(reading.path)
    if suffix in (".csv", ".tsv"):
        header, rows = separated_rows(reading, names)
        for where, row in rows if header else ():
            assert header
            cell_of(row, max(index for index, name in enumerate(header.columns) if name.strip()), header, where)
            yield where, {name: cell for name, cell in zip(header.columns, row, strict=False) if name.strip()}
    elif suffix in (".parquet", ".arrow"):
        rows_of_table = (row for batch in arrow_batches(reading) for row in batch.to_pylist())
        yield from ((f"{reading.path}, row {at}", without_nulls(row)) for at, row in enumerate(rows_of_table, 1))
    else:
        yield from json_records(reading, names)


def arrow_batches(reading: Reading) -> Iterator[Any]:
    import pyarrow.ipc

    if format_of(reading.path) == ".parquet":
        with _parquet(reading) as table:
            yield from table.iter_batches(PARQUET_BATCH_ROWS, use_threads=False)
    else:
        with _explaining_arrow(reading, "Arrow stream"):
            yield from pyarrow.ipc.open_stream(decompressed(reading.file))


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column all the fields that any of them has."""
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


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
        named = [column for name in names for column in named_columns(header.columns, name)]
        if named and not _is_row_of_data(header, named[0], candidates):
            return header
    return _likeliest_header(candidates)  # for the caller to say what it lacks


def _is_row_of_data(line: Header, name: str, candidates: list[Header]) -> bool:
    """Whether a cell only happens to say the name of the wanted column."""
    alike = [each for each in candidates if each.separator == line.separator]
    above, below, column = alike[: line.line - 1], alike[line.line :], line.columns.index(name)
    recurs = any(each.columns[column : column + 1] == [name] and each.columns != line.columns for each in below)
    if not any(map(_filled, above)):
        return recurs and not _holds_names(line)
    if any(cell.strip().isdigit() for cell in line.columns):
        return True
    if len(line.columns) == 1 and len(above) > 1 and _filled(above[-1]) and _filled(above[-2]):
        return True
    # A line that is as wide is the header, unless it reads like a title and this one like a header.
    rivals = [each for each in above if _filled(each) >= 2 and _width(each) >= len(line.columns)]
    is_title = [
        not _holds_names(each) or each.columns[1].startswith(" ") or not _filled(alike[each.line]) for each in rivals
    ]
    return bool(rivals) and (recurs or not _holds_names(line) or not all(is_title))


def _filled(line: Header) -> int:
    return sum(bool(cell.strip()) for cell in line.columns)


def _width(line: Header) -> int:
    """Without the empty cells that a spreadsheet pads a title with."""
    return max(number for number, cell in enumerate(line.columns, 1) if cell.strip())


def _holds_names(line: Header) -> bool:
    return all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in line.columns if cell.strip())


def _likeliest_header(candidates: list[Header]) -> Header:
    """The first line with several cells, which a title rarely has; or else the first with any."""
    return max(candidates, key=lambda header: min(2, _filled(header)))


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
        if separator == "\t" and _could_be_several_rows(row, header):
            raise Refusal(
                f"{where}: a quote opens here and closes on line {header.line + rows.line_num}, and each of these "
                "lines could also be a row of its own. Save the file as CSV or JSON Lines, which leave no doubt."
            )
        if row:
            yield where, row


def _could_be_several_rows(row: list[str], header: Header) -> bool:
    """Many programs write TSV with no quoting, in which a quotation mark is only text."""
    lines = [line for line in "\t".join(row).split("\n") if line]
    return len(lines) > 1 and all(line.count("\t") == len(header.columns) - 1 for line in lines)


def read_parquet(reading: Reading) -> Iterator[str]:
    with _parquet(reading) as table:
        column = text_or_only_column(table.schema_arrow.names, reading.column, str(reading.path), reading.remarks)
        yield from _texts(reading, table.iter_batches(PARQUET_BATCH_ROWS, columns=[column], use_threads=False), column)


@contextlib.contextmanager
def _parquet(reading: Reading) -> Iterator[Any]:
    import pyarrow.parquet

    with _explaining_arrow(reading, "Parquet"), contextlib.ExitStack() as stack:
        file: IO[bytes] = decompressed(reading.file)
        if file is not reading.file:  # Parquet is read from its end, which needs seeking.
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
        # Buffered, or a whole row group would be in memory at once.
        yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def read_arrow(reading: Reading) -> Iterator[str]:
    """The stream format, which `datasets` writes with `save_to_disk`."""
    import pyarrow.ipc

    with _explaining_arrow(reading, "Arrow stream"):
        batches = pyarrow.ipc.open_stream(decompressed(reading.file))
        column = text_or_only_column(batches.schema.names, reading.column, str(reading.path), reading.remarks)
        yield from _texts(reading, batches, column)


def _texts(reading: Reading, batches: Iterable[Any], column: str) -> Iterator[str]:
    values = (value for batch in batches for value in batch.column(column).to_pylist())
    for row, value in enumerate(values, 1):
        yield document(value.decode() if isinstance(value, bytes) else value, f"{reading.path}, row {row}")


@contextlib.contextmanager
def _explaining_arrow(reading: Reading, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise Refusal(
            f"{reading.path} is not a whole {kind} file of UTF-8 text ({error}). Copy or download it again."
        ) from None


def read_json(reading: Reading) -> Iterator[str]:
    """One reader serves `.json` and `.jsonl`, since each is often found under the other's name."""
    column = None
    for where, record in json_records(reading):
        if isinstance(record, dict):
            # The first record decides, so that one without text cannot pass off another value as it.
            column = column or text_or_only_column(list(record), reading.column, where, reading.remarks)
            record = record[column if column in record else text_column(list(record), column, where)]
        yield document(record, where)


def json_records(reading: Reading, names: Sequence[str] = ()) -> Iterator[tuple[str, object]]:
    """Each record with its place. An array stands for its items. An object with one of `names` is a record."""
    records = _values(reading)
    head = list(itertools.islice(records, 2))
    if (
        len(head) == 1
        and isinstance(only := head[0][1], dict)
        and (key := _wrapped_list(only, names or [reading.column]))
    ):
        reading.remarks.append(f"the records are taken from the list {key!r}")
        head = [(f"{head[0][0]}, record {number}", record) for number, record in enumerate(only[key], 1)]
    return itertools.chain(head, records)


def _wrapped_list(value: dict[str, object], names: Sequence[str | None]) -> str | None:
    """`data`, for a file that is all one object such as `{"version": 1, "data": [{"text": ...}]}`."""
    lists = [key for key, items in value.items() if isinstance(items, list) and items and isinstance(items[0], dict)]
    return lists[0] if len(lists) == 1 and not any(named_columns(list(value), name) for name in names) else None


def _values(reading: Reading) -> Iterator[tuple[str, object]]:
    """A line at a time for as long as each is a whole value, which is seven times as fast as streaming."""
    lines = _Lines(reading)
    while line := lines.read(READ_CHARS):
        try:
            value = json.loads(line) if line.strip() else []
        except (ValueError, RecursionError):
            lines.put_back(line)
            yield from _streamed(lines)
            return
        where = lines.begin_record()
        yield from ((where, record) for record in (value if isinstance(value, list) else [value]))


def _streamed(lines: "_Lines") -> Iterator[tuple[str, object]]:
    import json_stream

    where = None
    try:
        for value in json_stream.load_many(lines, tokenizer=_tokens):
            for record in value if isinstance(value, json_stream.base.StreamingJSONList) else [value]:
                where = lines.begin_record()
                yield where, json_stream.to_standard_types(record)
                where = None
    except (ValueError, OSError, RecursionError) as error:
        # The parser turns whatever reading raises into an error of its own.
        problem = f"{str(error).partition(' at index')[0]}, on line {lines.number}"
        message = f"{where or lines.begin_record()}: this is not valid JSON ({problem}). Correct or remove the record."
        raise lines.failure or Refusal(message) from None


def _tokens(lines: "_Lines") -> Iterator[tuple[int, Any]]:
    """Without a comma after an array's last item, which a script that writes a record at a time leaves."""
    from json_stream.select_tokenizer import default_tokenizer
    from json_stream.tokenizer import TokenType

    comma, closing = (TokenType.OPERATOR, ","), (TokenType.OPERATOR, "]")
    tokens = default_tokenizer(lines, correct_cursor=False, buffering=2**16)
    for token in tokens:
        if token == comma and (token := next(tokens, comma)) != closing:
            yield comma
        yield token


class _Lines(io.TextIOBase):
    """Gives a parser no more than a line at once, and so knows which line it is on."""

    def __init__(self, reading: Reading) -> None:
        self._stream, self._path, self._again = TextStream(reading), reading.path, io.StringIO()
        self._record, self._record_chars = f"{reading.path}, line 1", 0
        self.number = 1
        self.failure: Exception | None = None

    def begin_record(self) -> str:
        self._record, self._record_chars = f"{self._path}, line {self.number}", 0
        return self._record

    def put_back(self, text: str) -> None:
        self._again = io.StringIO(text)

    def read(self, size: Any = READ_CHARS) -> str:
        if not size:
            return ""
        if text := self._again.read(size):
            return text
        try:
            if self._record_chars > MAX_DOCUMENT_CHARS + READ_CHARS:
                raise too_long(self._record)
            self.number, text = self._stream.line, self._stream.readline(size)
        except Exception as error:
            self.failure = error
            raise
        self._record_chars += len(text)
        return text
