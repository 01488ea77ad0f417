"""Reads Parquet files and Arrow streams."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from primus.data.readers.columns import document, text_or_only_column
from primus.data.readers.files import format_of
from primus.data.readers.text_files import Reading, decompressed
from primus.errors import Refusal

PARQUET_BATCH_ROWS = 64


def arrow_batches(reading: Reading) -> Iterator[Any]:
    """Yields the record batches of a Parquet file or an Arrow stream, with all their columns."""
    import pyarrow.ipc

    if format_of(reading.path) == ".parquet":
        with _parquet(reading) as table:
            yield from table.iter_batches(PARQUET_BATCH_ROWS, use_threads=False)
    else:
        with _explaining_arrow(reading, "Arrow stream"):
            yield from pyarrow.ipc.open_stream(decompressed(reading.file))


def rows_of(batch: Any, *, parses_json: bool) -> Iterator[Any]:
    """Yields a batch's rows, without null fields. With `parses_json`, values of Arrow's JSON type are parsed.

    `datasets` stores objects whose fields differ in that type, which pyarrow gives as text.
    """
    fields = [field for field in batch.schema if parses_json and "json" in str(field.type).lower()]
    for row in map(without_nulls, batch.to_pylist()):
        yield row | {field.name: _parsed(row[field.name], field.type) for field in fields if field.name in row}


def _parsed(value: Any, kind: Any) -> Any:
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, dict):
        return {name: _parsed(each, kind.field(name).type) for name, each in value.items()}
    is_list = isinstance(value, list) and hasattr(kind, "value_type")
    return [_parsed(each, kind.value_type) for each in value] if is_list else value


def without_nulls(value: Any) -> Any:
    """Removes null fields at any depth, since Arrow gives every object in a column all the fields that any has."""
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def read_parquet(reading: Reading) -> Iterator[str]:
    """Yields the text of each row of a Parquet file, and reads no other column."""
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
        # Without the buffer, a whole row group would be in memory at once.
        yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def read_arrow(reading: Reading) -> Iterator[str]:
    """Yields the text of each row of an Arrow stream, the format that `datasets` writes with `save_to_disk`."""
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
