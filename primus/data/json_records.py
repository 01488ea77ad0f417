"""Reads JSON Lines and JSON arrays one record at a time, however large the file."""

import json
import re
from collections.abc import Iterator

from primus.data.columns import document, named_columns, text_column, text_or_only_column
from primus.data.decoding import MAX_DOCUMENT_CHARS, Reading, TextStream, too_long
from primus.errors import Refusal

READ_CHARS = 2**16
WHITESPACE = re.compile(r"\s*")
DECODER = json.JSONDecoder()


def read_json(reading: Reading) -> Iterator[str]:
    """One reader serves `.json` and `.jsonl`, since each is often found under the other's name."""
    column = None
    for where, record in json_records(reading):
        if isinstance(record, dict):
            # The first record decides, so that one without text cannot pass off another value as it.
            column = column or text_or_only_column(list(record), reading.column, where, reading.remarks)
            record = record[column if column in record else text_column(list(record), column, where)]
        yield document(record, where)


def json_records(reading: Reading) -> Iterator[tuple[str, object]]:
    scanner = _Scanner(reading)
    while scanner.peek():
        if scanner.take("["):
            yield from _array_items(scanner)
            continue
        where, value = scanner.where(), scanner.value()
        if isinstance(value, dict) and (key := _wrapped_list(value, reading.column, scanner)):
            reading.remarks.append(f"the records are taken from the list {key!r}")
            yield from ((f"{where}, record {n}", record) for n, record in enumerate(value[key], 1))
        else:
            yield where, value


def _array_items(scanner: "_Scanner") -> Iterator[tuple[str, object]]:
    while not scanner.take("]"):
        yield scanner.where(), scanner.value()
        if not scanner.take(",") and scanner.peek() != "]":
            raise _not_json(scanner.where(), "expecting ',' or ']'")


def _wrapped_list(value: dict[str, object], field: str | None, scanner: "_Scanner") -> str | None:
    """`data`, for a file that is all one object such as `{"version": 1, "data": [{"text": ...}]}`."""
    if scanner.values_read > 1 or named_columns(list(value), field):
        return None
    lists = {key: items for key, items in value.items() if isinstance(items, list) and items}
    of_records = [key for key, items in lists.items() if isinstance(items[0], dict)]
    return of_records[0] if len(of_records) == 1 and not scanner.peek() else None


def _not_json(where: str, problem: str) -> Refusal:
    return Refusal(f"{where}: this is not valid JSON ({problem}). Correct or remove the record.")


class _Scanner:
    """Takes JSON values from a window that slides over the file."""

    def __init__(self, reading: Reading) -> None:
        self._stream = TextStream(reading)
        self._path = reading.path
        self._window = ""
        self._start = 0
        self._line = 1
        self.values_read = 0

    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character past any white space; empty at the end."""
        while True:
            blank = WHITESPACE.match(self._window, self._start)
            self._move_to(blank.end() if blank else self._start)
            if self._start < len(self._window) or not self._widen():
                return self._window[self._start : self._start + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._start += found
        return found

    def value(self) -> object:
        while True:
            try:
                value, end = DECODER.raw_decode(self._window, self._start)
            except json.JSONDecodeError as error:
                if not (_may_be_cut_short(error) and self._widen()):
                    raise _not_json(self.where(), self._problem(error)) from None
            except (RecursionError, ValueError):
                raise _not_json(self.where(), "nested too deeply, or a number is too long") from None
            else:
                self._move_to(end)
                self.values_read += 1
                return value

    def _problem(self, error: json.JSONDecodeError) -> str:
        lines_down = self._window.count("\n", self._start, error.pos)
        problem = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        return f"{problem} on line {self._line + lines_down}" if lines_down else problem

    def _move_to(self, end: int) -> None:
        self._line += self._window.count("\n", self._start, end)
        self._start = end

    def _widen(self) -> bool:
        rest = self._window[self._start :]
        if len(rest) > MAX_DOCUMENT_CHARS:
            raise too_long(self.where())
        more = self._stream.read(min(max(READ_CHARS, len(rest)), MAX_DOCUMENT_CHARS + 1 - len(rest)))
        if more:
            self._window, self._start = rest + more, 0
        return bool(more)


def _may_be_cut_short(error: json.JSONDecodeError) -> bool:
    """Whether the error can come from the window's end, as it does inside a string, word or escape."""
    return error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < 16
