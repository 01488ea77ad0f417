"""Finds the text files that a file, folder or glob stands for."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from primus.config.schema import Data
from primus.config.schema.launch import listed
from primus.errors import Refusal, did_you_mean, one_of

PLAIN_FORMATS = (".txt", ".md")
FORMATS = (*PLAIN_FORMATS, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd")
WHAT_IS_READ = f"Primus reads {one_of(FORMATS)} files, also compressed as .gz or .zst."
DATASET_PAPERWORK = ("readme.md", "readme.txt", "license.md", "license.txt", "dataset_infos.json")


@dataclass(frozen=True)
class Source:
    """One entry of `data.path`, or `data.eval_path`."""

    key: str
    path: str
    files: tuple[Path, ...]
    skipped: tuple[Path, ...]

    def __str__(self) -> str:
        return f"{self.key}={self.path}"

    def holds_no_text(self) -> Refusal:
        return Refusal(f"{self} holds no text: every file or row is empty. Give files with text in them.")


def listed_paths(data: Data) -> tuple[str, ...]:
    return listed(data.path or ())


def training_sources(data: Data) -> list[Source]:
    if not data.path:
        raise Refusal(f"data=text needs data.path=FILE, FOLDER or GLOB. {WHAT_IS_READ}")
    return [find_source("data.path", path) for path in listed_paths(data)]


def eval_source(data: Data) -> Source | None:
    return find_source("data.eval_path", data.eval_path) if data.eval_path else None


def find_source(key: str, path: str) -> Source:
    """The files in order of their names. A path that exists is never taken for a glob."""
    try:
        found = sorted(_files_under(matches_of(key, path), set()))
    except OSError as error:
        raise unreadable(error.filename or path, error) from None
    files = [file for file in found if format_of(file)]
    if any(format_of(file) not in PLAIN_FORMATS for file in files) and len(files) > 1:
        files = [file for file in files if file.name.lower() not in DATASET_PAPERWORK]
    if not files:
        holds = f"only files of other types, such as {found[0].name}" if found else "no files"
        raise Refusal(f"{key}={path} has {holds}. {WHAT_IS_READ}")
    return Source(key, path, tuple(files), tuple(sorted(set(found) - set(files))))


def format_of(file: Path) -> str | None:
    """`.csv` for `Books.CSV.gz`."""
    name = Path(file.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix
    return suffix if suffix in FORMATS else None


def stamp(file: Path) -> tuple[str, int, int, int]:
    try:
        status = file.stat()
    except OSError as error:
        raise unreadable(file, error) from None
    # `cp -p` and `rsync -t` can replace a file and keep its size and mtime, but not its ctime.
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def unreadable(path: object, error: OSError) -> Refusal:
    return Refusal(f"Cannot read {path}: {error.strerror or error}. Make it readable, or leave it out.")


def matches_of(key: str, path: str) -> list[Path]:
    if os.path.lexists(path):
        return [Path(path)]
    if glob.escape(path) == path:
        parent, name = Path(path).parent, Path(path).name
        nearest = did_you_mean(name, (file.name for file in parent.glob("*")))
        raise Refusal(f"{key}={path} does not exist.{nearest or ' Give a file, folder or glob.'}")
    matches = glob.glob(path, recursive=True)  # noqa: PTH207 (Path.glob takes no absolute pattern)
    if not matches:
        raise Refusal(f"{key}={path} matches no file. Check the pattern; ** matches folders at any depth.")
    return sorted(map(Path, matches))


def _files_under(paths: list[Path], seen: set[tuple[int, int]]) -> Iterator[Path]:
    """Each file once, however many links or matches lead to it. Hidden entries are not data."""
    for path in paths:
        if not path.exists() and not format_of(path):
            continue
        status = path.stat()
        if (status.st_dev, status.st_ino) in seen:
            continue
        if path.is_dir():
            seen.add((status.st_dev, status.st_ino))
            yield from _files_under(sorted(p for p in path.iterdir() if not p.name.startswith(".")), seen)
        elif path.is_file():
            if format_of(path):
                seen.add((status.st_dev, status.st_ino))
            yield path
