"""Records with `input_ids`, in JSON, Parquet or Arrow: each is a document."""

from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from primus.config.schema import Config
from primus.data.decoding import Reading, named_columns, quoted_names
from primus.data.documents import explaining_damage, open_reading
from primus.data.files import format_of
from primus.data.loaders import DOCUMENT_START, Tokens
from primus.data.readers.arrow import arrow_batches
from primus.data.readers.json_values import json_records
from primus.errors import Refusal

IDS, MASK = "input_ids", "attention_mask"


class Row(NamedTuple):
    where: str
    ids: Tokens
    bytes_read: int


def read_rows(path: Path, field: str | None, remarks: list[str]) -> Generator[Row, None, None]:
    """Without the tokens that an attention mask calls padding."""
    with open_reading(path, field) as reading, explaining_damage(reading):
        records = _of_table if format_of(path) in (".parquet", ".arrow") else _of_json
        for where, ids, mask in records(reading):
            row = _ids(ids, where)
            if mask is not None and np.shape(mask) == row.shape:
                row = row[np.asarray(mask) != 0]
            if len(row) and not 0 <= row.min() <= row.max() < DOCUMENT_START:
                wrong = row.min() if row.min() < 0 else row.max()
                raise Refusal(f"{where}: {wrong:,} is not a token's id. Name a column of ids with data.field.")
            yield Row(where, row.astype(np.uint32), reading.bytes_read())
        remarks += reading.remarks


def highest_of(rows: Iterable[Row]) -> tuple[int, str]:
    return max(((int(ids.max()), where) for where, ids, _ in rows if len(ids)), default=(0, ""))


def require_in_vocabulary(config: Config, token: int, where: str) -> None:
    if token not in range(size := config.model.vocab_size):
        larger = "" if token < 0 or config.checkpoint.init_from else ", or a larger model.vocab_size"
        raise Refusal(
            f"{where}: the id {token:,} is not in {config.model.name}'s vocabulary of {size:,}. "
            f"Use tokens from this model's own tokenizer{larger}."
        )


def _of_json(reading: Reading) -> Iterator[tuple[str, Any, Any]]:
    for where, record in json_records(reading, [reading.column or IDS]):
        if not isinstance(record, dict):
            raise Refusal(f'{where}: a record must be an object, such as {{"{IDS}": [5, 8, 13]}}.')
        ids, mask = _columns(list(record), reading, where)
        yield where, record[ids], record.get(mask)


def _of_table(reading: Reading) -> Iterator[tuple[str, Any, Any]]:
    number = 0
    for batch in arrow_batches(reading):
        ids, mask = _columns(batch.schema.names, reading, str(reading.path))
        masks = map(_cell, batch.column(mask)) if mask else [None] * len(batch)
        for row, own in zip(map(_cell, batch.column(ids)), masks, strict=True):
            number += 1
            yield f"{reading.path}, row {number}", row, own


def _cell(scalar: Any) -> Any:
    """A list of numbers stays in Arrow's memory, which is ten times as fast as making Python's of it."""
    values: Any = getattr(scalar, "values", None)
    return values.to_numpy(zero_copy_only=False) if hasattr(values, "to_numpy") else scalar.as_py()


def _columns(columns: list[str], reading: Reading, where: str) -> tuple[str, str | None]:
    """Those of the ids and of their mask."""
    if len(named := named_columns(columns, reading.column or IDS)) != 1:
        text = " For text, use data=text." if named_columns(columns, None) else ""
        raise Refusal(
            f"{where}: there is no one column {reading.column or IDS!r}. The columns are: "
            f"{quoted_names(columns) or 'none'}. Name the one that holds the ids with data.field=NAME.{text}"
        )
    if "labels" in columns and not reading.remarks:
        reading.remarks.append("its labels are not read, and every token counts in the loss")
    return named[0], next(iter(named_columns(columns, MASK)), None)


def _ids(value: Any, where: str) -> Tokens:
    try:
        ids = np.asarray([] if value is None else value)
    except ValueError:  # lists of unequal lengths
        ids = np.asarray(None)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise Refusal(f"{where}: {value!r:.60} is not a list of integers. Name a column of ids with data.field.")
    return ids
