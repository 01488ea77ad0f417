"""Reads records from JSON, JSON Lines, CSV, Parquet and Arrow files."""

from collections.abc import Iterator, Sequence

from primus.data.readers.arrow import arrow_batches, rows_of
from primus.data.readers.files import format_of
from primus.data.readers.json_values import json_records
from primus.data.readers.separated import cell_of, separated_rows
from primus.data.readers.text_files import Reading


def read_records(reading: Reading, names: Sequence[str], *, parses_json: bool = True) -> Iterator[tuple[str, object]]:
    """Yields each record's place in the file, and the record with all its columns.

    `names` are columns that records are expected to have. They tell a table's header from a title above it, and a JSON
    record from an object that wraps a list of records.
    """
    suffix = format_of(reading.path)
    if suffix in (".csv", ".tsv"):
        header, rows = separated_rows(reading, names)
        for where, row in rows if header else ():
            assert header
            cell_of(row, max(index for index, name in enumerate(header.columns) if name.strip()), header, where)
            yield where, {name: cell for name, cell in zip(header.columns, row, strict=False) if name.strip()}
    elif suffix in (".parquet", ".arrow"):
        rows_of_table = (row for batch in arrow_batches(reading) for row in rows_of(batch, parses_json=parses_json))
        yield from ((f"{reading.path}, row {at}", row) for at, row in enumerate(rows_of_table, 1))
    else:
        yield from json_records(reading, names)
