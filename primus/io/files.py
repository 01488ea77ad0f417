"""Writes files and folders atomically, and reads JSON and JSON Lines that another process may be writing."""

import contextlib
import csv
import io
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

Record = dict[str, Any]
_BLOCK_BYTES = 1 << 14
_LONGEST_PAUSE_SECONDS = 2


class Stamp(NamedTuple):
    """A file's path, size and times. While they stay the same, its content is taken to be the same."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int
    """`cp -p` and `rsync -t` can replace a file and keep its size and mtime, but not its ctime."""


def stamp_of(file: Path) -> Stamp:
    status = file.stat()
    return Stamp(str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@contextlib.contextmanager
def atomic_file(path: Path, *, draft: Path | None = None, flush: bool = True) -> Iterator[Path]:
    """Yields a draft to write, which replaces `path` if the block ends without an error.

    The draft is by default a hidden file beside `path`. `flush=False` does not wait for the disk, which suits files
    that are many and carry their own checksums.
    """
    draft = draft or _draft_beside(path)
    try:
        yield draft
        if flush:
            flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: Path, *, draft: Path | None = None) -> Iterator[Path]:
    """Yields an empty draft to fill, which becomes the folder `path` if the block ends without an error.

    The draft is by default a hidden folder beside `path`. A draft that the caller names is emptied first, so that a
    writer that was killed leaves nothing for good. An `OSError` is raised if `path` has files in it by the end.
    """
    draft = draft or _draft_beside(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        publish_folder(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish_folder(draft: Path, path: Path) -> None:
    """Renames a finished draft to `path`, and waits until the disk has the new name. Its writers flush its files."""
    flush_to_disk(draft)
    draft.rename(path)
    flush_to_disk(path.parent)


def _draft_beside(path: Path) -> Path:
    """Returns a name that no other writer has, even where locks do not reach across nodes."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")


def write_atomically(path: Path, text: str | bytes) -> None:
    with atomic_file(path) as draft:
        draft.write_bytes(text.encode(errors="surrogateescape") if isinstance(text, str) else text)


def write_json(path: Path, document: Mapping[str, Any], *, allow_nan: bool = False) -> None:
    write_atomically(path, json.dumps(document, indent=2, allow_nan=allow_nan) + "\n")


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    append_lines(path, [record])


def append_lines(path: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    """Appends the lines in one write, so that a kill does not leave only some of them."""
    with path.open("ab") as file:
        file.write("".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode())


def flush_to_disk(path: Path) -> None:
    """Waits until the disk has a file's content, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def patiently(is_over: Callable[[], object]) -> Iterator[float]:
    """Yields the seconds waited so far, until `is_over` returns true.

    The pauses grow, since thousands of ranks may be asking one file system.
    """
    started = time.monotonic()
    while not is_over():
        yield (waited := time.monotonic() - started)
        time.sleep(min(0.02 + waited / 20, _LONGEST_PAUSE_SECONDS))


def wait_for_file(path: Path, seconds: float = math.inf) -> bool:
    """Returns whether the file appears within `seconds`.

    It lists the folder, since NFS would answer a question about the file from its cache of absent names.
    """
    return all(waited < seconds for waited in patiently(lambda: path in path.parent.glob("*")))


def read_json(path: Path) -> Record | None:
    """Returns a file's JSON object, or None if the file is missing or damaged."""
    try:
        return _parse(path.read_bytes())
    except OSError:
        return None


def records(path: Path) -> Iterator[Record]:
    """Yields the records of a JSON Lines file, except any that a kill cut short."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n") and (record := _parse(line)):
                yield record


def records_from_end(path: Path) -> Iterator[Record]:
    return (record for _, line in _lines_from_end(path) if (record := _parse(line)))


def cut_after(path: Path, is_kept: Callable[[Record], bool]) -> None:
    """Removes the lines after the last line for which `is_kept` is true."""
    ends = (end for end, line in _lines_from_end(path) if (record := _parse(line)) and is_kept(record))
    size = next(ends, 0)
    with atomic_file(path) as draft:  # cutting in place would also cut a backup made with `cp -l`
        draft.touch()
        if size:
            os.truncate(shutil.copyfile(path, draft), size)


def _lines_from_end(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields each complete line, from last to first, with the offset at which it ends."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        end, size = file.seek(0, os.SEEK_END), _BLOCK_BYTES
        while end:
            start = file.seek(max(0, end - size))
            *lines, unfinished = file.read(end - start).split(b"\n")
            whole = lines[1:] if start else lines
            size = _BLOCK_BYTES if whole else 2 * size
            end -= len(unfinished)
            for line in reversed(whole):
                yield end, line
                end -= len(line) + 1


class Tail:
    """Follows a JSON-lines file as it grows, or is replaced by a shorter one."""

    def __init__(self, path: Path, *, from_end: bool = False) -> None:
        self.path = path
        self._offset, self._last_line = 0, b""
        if from_end and (last := next(_lines_from_end(path), None)):
            self._offset, self._last_line = last[0], last[1] + b"\n"

    def read(self) -> list[Record]:
        """Returns the records added since the last call, or all records if the file was rewritten."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    self._offset, self._last_line = file.seek(0), b""
                lines = [line for line in file if line.endswith(b"\n")]
        except FileNotFoundError:
            return []
        self._offset += sum(map(len, lines))
        self._last_line = lines[-1] if lines else self._last_line
        return list(filter(None, map(_parse, lines)))


def _parse(content: bytes) -> Record | None:
    try:
        record = from_json(content)  # three times as fast as `json`, which matters for a million steps
    except ValueError:
        try:
            record = json.loads(content)  # a file's name that is not UTF-8 is written as half a surrogate pair
        except ValueError:
            return None
    return record if isinstance(record, dict) else None


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> Path:
    """Writes the rows with a column for each key that any row has."""
    text, names = io.StringIO(), dict.fromkeys(name for row in rows for name in row)
    csv.writer(text).writerows([map(as_text, names), *([as_text(row.get(name)) for name in names] for row in rows)])
    write_atomically(path, text.getvalue())
    return path


def as_text(cell: Any) -> Any:
    """Returns the cell with a quote in front if a spreadsheet would run it as a formula."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    return cell if cell.removeprefix("-").isdecimal() else f"'{cell}"
