"""Reads records with `input_ids` from JSON, Parquet or Arrow files. Each record is one document."""

import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from primus.config.schema import Config
from primus.config.schema.data import Data
from primus.config.schema.launch import listed
from primus.data.readers.arrow import arrow_batches
from primus.data.readers.columns import named_columns, quoted_names
from primus.data.readers.documents import explaining_damage, open_reading
from primus.data.readers.files import format_of
from primus.data.readers.json_values import json_records
from primus.data.readers.text_files import Reading
from primus.data.readers.token_ids import DOCUMENT_START, Tokens
from primus.errors import Refusal

IDS, MASK = "input_ids", "attention_mask"
_LABELS = re.compile(r"(labels?|targets?)(_ids)?", re.IGNORECASE)
_LOSS_COLUMNS = re.compile(
    rf"{_LABELS.pattern}|weights?|mask|(loss|labels?|completion|assistant|response|target|train|token|action)"
    r"(_tokens)?_(mask|weight|scale)s?",
    re.IGNORECASE,
)
Record = tuple[str, Any, dict[str, Any]]
"""A record's place, its ids, and the columns that say which of the ids count."""


class Row(NamedTuple):
    where: str
    ids: Tokens
    bytes_read: int


def read_rows(path: Path, data: Data, remarks: list[str], *, checks_masks: bool) -> Generator[Row, None, None]:
    """Yields each record's ids, without the tokens that its attention mask calls padding.

    With `checks_masks`, it refuses a record whose other columns would keep some tokens out of the loss.
    """
    with open_reading(path, data.field) as reading, explaining_damage(reading):
        records = _table_records if format_of(path) in (".parquet", ".arrow") else _json_records
        for where, ids, others in records(reading):
            row = _ids(ids, where)
            mask = others.pop(MASK, None)
            is_kept = np.asarray(mask) != 0 if mask is not None and _shape(mask) == row.shape else None
            if checks_masks:
                if mask is not None and is_kept is None and len(row):
                    raise Refusal(f"{where}: its {MASK} is not as long as its {len(row):,} ids. Mend the record.")
                for name in others.keys() - set(listed(data.metadata)):
                    _require_all_trained(where, name, others[name], row, is_kept)
            row = row if is_kept is None else row[is_kept]
            if len(row) and not 0 <= row.min() <= row.max() < DOCUMENT_START:
                wrong = row.min() if row.min() < 0 else row.max()
                raise Refusal(f"{where}: {wrong:,} is not a token's id. Name a column of ids with data.field.")
            yield Row(where, row.astype(np.uint32), reading.bytes_read())
        remarks += reading.remarks


def highest_id(rows: Iterable[Row]) -> tuple[int, str]:
    """Returns the highest id in the rows, and the place of its row."""
    return max(((int(ids.max()), where) for where, ids, _ in rows if len(ids)), default=(0, ""))


def require_in_vocabulary(config: Config, token: int, where: str) -> None:
    if token not in range(size := config.model.vocab_size):
        larger = "" if token < 0 or config.checkpoint.init_from else ", or a larger model.vocab_size"
        raise Refusal(
            f"{where}: the id {token:,} is not in {config.model.name}'s vocabulary of {size:,}. "
            f"Use tokens from this model's own tokenizer{larger}."
        )


def _require_all_trained(where: str, name: str, values: Any, ids: Tokens, is_kept: Any) -> None:
    """Refuses a column of labels or weights that would keep some tokens out of the loss.

    Labels that only repeat the ids, shifted or not, are accepted. So is a column that has no value for each token.
    """
    if (shape := _shape(values)) != ids.shape:
        # A few labels are a text's classes, unless some are the -100 that keeps a token out of the loss.
        is_of_numbers = shape is not None and len(shape) == 1 and np.asarray(values).dtype.kind in "biuf"
        if is_of_numbers and len(ids) and _masks_some(name, np.asarray(values)):
            raise Refusal(
                f"{where}: its {name} has {len(values):,} values for {len(ids):,} ids, and would keep some out of the "
                f"loss. Give the conversations to data=chat, or add data.metadata={name} to train on every token."
            )
        return
    values, ids = (np.asarray(each) if is_kept is None else np.asarray(each)[is_kept] for each in (values, ids))
    if not _LABELS.fullmatch(name):
        masks_nothing = bool((values[1:] == 1).all())
    else:
        masks_nothing = np.array_equal(values[1:], ids[1:]) or np.array_equal(values[:-1], ids[1:])
    if not masks_nothing:
        raise Refusal(
            f"{where}: its {name} would keep some tokens out of the loss, and data=tokens trains on them all. Give the "
            f"conversations to data=chat, or add data.metadata={name} to train on every token."
        )


def _masks_some(name: str, values: Any) -> bool:
    return bool((values < 0).any() if _LABELS.fullmatch(name) else (values != 1).any())


def _shape(value: Any) -> tuple[int, ...] | None:
    try:
        return np.shape(value)
    except ValueError:  # lists of unequal lengths
        return None


def _json_records(reading: Reading) -> Iterator[Record]:
    for where, record in json_records(reading, [reading.column or IDS]):
        if not isinstance(record, dict):
            raise Refusal(f'{where}: a record must be an object, such as {{"{IDS}": [5, 8, 13]}}.')
        ids, others = _columns(list(record), reading, where)
        yield where, record[ids], {name: record[column] for name, column in others.items()}


def _table_records(reading: Reading) -> Iterator[Record]:
    number = 0
    for batch in arrow_batches(reading):
        ids, others = _columns(batch.schema.names, reading, str(reading.path))
        for row, *values in zip(*(map(_cell, batch.column(each)) for each in (ids, *others.values())), strict=True):
            number += 1
            yield f"{reading.path}, row {number}", row, dict(zip(others, values, strict=True))


def _cell(scalar: Any) -> Any:
    """Returns a cell's value.

    A list of numbers stays in Arrow's memory, which is ten times as fast as a Python list.
    """
    values: Any = getattr(scalar, "values", None)
    return values.to_numpy(zero_copy_only=False) if hasattr(values, "to_numpy") else scalar.as_py()


def _columns(columns: list[str], reading: Reading, where: str) -> tuple[str, dict[str, str]]:
    """Returns the column of the ids, and the columns that say which ids count, by the names that they stand for."""
    if len(named := named_columns(columns, reading.column or IDS)) != 1:
        text = " For text, use data=text." if named_columns(columns, None) else ""
        raise Refusal(
            f"{where}: there is no one column {reading.column or IDS!r}. The columns are: "
            f"{quoted_names(columns) or 'none'}. Name the one that holds the ids with data.field=NAME.{text}"
        )
    loss_columns = {each: each for each in columns if _LOSS_COLUMNS.fullmatch(each) and each != named[0]}
    return named[0], loss_columns | ({MASK: masks[0]} if (masks := named_columns(columns, MASK)) else {})


def _ids(value: Any, where: str) -> Tokens:
    try:
        ids = np.asarray([] if value is None else value)
    except ValueError:  # lists of unequal lengths
        ids = np.asarray(None)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise Refusal(f"{where}: {value!r:.60} is not a list of integers. Name a column of ids with data.field.")
    return ids
