"""Reads JSON and JSON Lines files, a record at a time."""

import io
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from primus.data.readers.columns import document, named_columns, text_column, text_or_only_column
from primus.data.readers.text_files import MAX_DOCUMENT_CHARS, Reading, TextStream, too_long
from primus.errors import Refusal

READ_CHARS = 2**20


def read_json(reading: Reading) -> Iterator[str]:
    """Yields the text of each record.

    It serves both `.json` and `.jsonl`, since each is often found under the other's name.
    """
    column = None
    for where, record in json_records(reading):
        if isinstance(record, dict):
            # The first record decides the column, so that a later record without it cannot give another as its text.
            column = column or text_or_only_column(list(record), reading.column, where, reading.remarks)
            record = record[column if column in record else text_column(list(record), column, where)]
        yield document(record, where)


def json_records(reading: Reading, names: Sequence[str] = ()) -> Iterator[tuple[str, object]]:
    """Yields each record's place in the file, and the record. An array stands for its items.

    A file that is one object around a list of objects stands for that list, unless the object has one of `names`.
    """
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
    """Returns the key of the list of records in a file such as `{"version": 1, "data": [{"text": ...}]}`, or None."""
    lists = [key for key, items in value.items() if isinstance(items, list) and items and isinstance(items[0], dict)]
    return lists[0] if len(lists) == 1 and not any(named_columns(list(value), name) for name in names) else None


def _values(reading: Reading) -> Iterator[tuple[str, object]]:
    """Yields the file's values, a line at a time for as long as each line is a whole value, and then by streaming.

    Parsing whole lines is seven times as fast as streaming.
    """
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
    """Yields the JSON tokens, without a comma after an array's last item.

    A script that writes a record at a time often leaves such a comma.
    """
    from json_stream.select_tokenizer import default_tokenizer
    from json_stream.tokenizer import TokenType

    comma, closing = (TokenType.OPERATOR, ","), (TokenType.OPERATOR, "]")
    tokens = default_tokenizer(lines, correct_cursor=False, buffering=2**16)
    for token in tokens:
        if token == comma and (token := next(tokens, comma)) != closing:
            yield comma
        yield token


class _Lines(io.TextIOBase):
    """A text stream that gives a parser no more than one line at once, and so knows which line the parser is on."""

    def __init__(self, reading: Reading) -> None:
        self._stream, self._path, self._again = TextStream(reading), reading.path, io.StringIO()
        self._record, self._record_chars = f"{reading.path}, line 1", 0
        self.number = 1
        self.failure: Exception | None = None

    def begin_record(self) -> str:
        """Notes that a record starts on the present line, and returns that place."""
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
