"""Lists the files that a file, folder or glob stands for, and tells their formats from their names."""

import glob
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from primus.config.schema.data import Data
from primus.config.schema.launch import listed
from primus.errors import Refusal, did_you_mean
from primus.io.files import Stamp, stamp_of

PLAIN_FORMATS = (".txt", ".md")
FORMATS = (*PLAIN_FORMATS, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd")
INDEXED = (".bin", ".idx")
"""The endings of a pair of Megatron's files."""
_OUTPUT_MARKERS = (
    *({"config.yaml", "logs"}, {"result.json", "logs"}, {"sweep.json", "0"}),
    *({"tokens.bin", "index.json"}, {"report.html", "collectives.json"}, {"model_index.json"}),
    *({"config.json", "model.safetensors"}, {"config.json", "model.safetensors.index.json"}),
)
"""Sets of file names, each of which marks a folder as a run, a sweep, a cache, a report or an exported model."""
_REPORT_TABLES = ("summary.csv", "collectives.csv")


def listed_paths(data: Data) -> tuple[str, ...]:
    """Returns the entries of `data.path`, which may be one path or a list."""
    return listed(data.path or ())


def find_under(key: str, path: str) -> tuple[list[Path], list[Path]]:
    """Returns the files that a path stands for, and the files and folders that were skipped."""
    left_out: list[Path] = []
    try:
        matches = matches_of(key, path)
        if not os.path.lexists(path):
            matches, left_out = _without_output_folders(matches, path)
        return sorted(_files_under(matches, set(), left_out)), left_out
    except OSError as error:
        raise unreadable(error.filename or path, error) from None


def find_all(folder: Path) -> list[Path]:
    """Returns a folder's files at any depth, without hidden files and without Primus's outputs."""
    return list(_files_under([folder], set(), []))


def holds_output(folder: Path) -> bool:
    """Returns whether Primus wrote a folder, whose `.json` and `.jsonl` files and sample videos are then not data."""
    return any(all(os.path.lexists(folder / name) for name in signs) for signs in _OUTPUT_MARKERS)


def _without_output_folders(matches: list[Path], pattern: str) -> tuple[list[Path], list[Path]]:
    """Returns a glob's matches that are outside Primus's output folders, and the output folders that it skipped.

    Only folders below the place where the glob starts count.
    """
    depth = next(number for number, part in enumerate(Path(pattern).parts) if glob.escape(part) != part)
    folders = {each for match in matches for each in (match, *match.parents) if len(each.parts) > depth}
    outputs = {folder for folder in folders if folder.is_dir() and holds_output(folder)}
    return [match for match in matches if outputs.isdisjoint((match, *match.parents))], sorted(outputs)


def format_of(file: Path) -> str | None:
    """Returns a file's format, such as `.csv` for `Books.CSV.gz`, or None if it is not one of `FORMATS`."""
    name = Path(file.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix
    return suffix if suffix in FORMATS else None


def stamp(file: Path) -> Stamp:
    """Returns the path, size and times by which a cache knows a file. It refuses a file that cannot be read."""
    try:
        return stamp_of(file)
    except OSError as error:
        raise unreadable(file, error) from None


def unreadable(path: object, error: OSError) -> Refusal:
    return Refusal(f"Cannot read {path}: {error.strerror or error}. Make it readable, or leave it out.")


def matches_of(key: str, path: str) -> list[Path]:
    """Returns the path itself if it exists, and otherwise its matches as a glob. It refuses a path that has none."""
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


def _files_under(paths: list[Path], seen: set[tuple[int, int]], left_out: list[Path]) -> Iterator[Path]:
    """Yields each file once, however many links or matches lead to it."""
    for path in paths:
        if not format_of(path) and not path.exists():
            left_out.append(path)
            continue
        status = path.stat()
        if (status.st_dev, status.st_ino) in seen:
            continue
        if stat.S_ISDIR(status.st_mode):
            seen.add((status.st_dev, status.st_ino))
            yield from _files_under(_entries(path, left_out), seen, left_out)
        elif stat.S_ISREG(status.st_mode):
            if format_of(path) or path.suffix in INDEXED:
                seen.add((status.st_dev, status.st_ino))
            yield path


def _entries(folder: Path, left_out: list[Path]) -> list[Path]:
    """Returns a folder's entries, without Primus's outputs and hidden entries.

    It adds the outputs to `left_out`, and also those hidden entries that look like data.
    """
    entries, has_report = [], (folder / "report.html").exists()
    with os.scandir(folder) as listing:  # its entries tell a folder from a file without another system call
        is_folder = {Path(each.path): each.is_dir() for each in listing}
    for path in sorted(is_folder):
        if path.name.startswith("."):
            left_out += [path] if format_of(path) else []
        elif (has_report and path.name in _REPORT_TABLES) or (is_folder[path] and holds_output(path)):
            left_out.append(path)
        else:
            entries.append(path)
    return entries
