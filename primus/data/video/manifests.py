"""Finds clips and their captions: in a manifest, in a pair of lists, or in a folder with a `.txt` beside each."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from primus.data.readers.columns import document, named_columns, quoted_names
from primus.data.readers.documents import explaining_damage, open_reading, read_lines
from primus.data.readers.files import format_of, holds_output, matches_of, unreadable
from primus.data.readers.json_values import json_records
from primus.data.readers.lookups import looked_up_once
from primus.data.readers.separated import cell_of, separated_rows
from primus.data.readers.text_files import Reading
from primus.data.versions import CURRENT, ReaderRules
from primus.errors import Refusal, one_of

VIDEOS = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mpeg", ".mts", ".3gp", ".wmv", ".flv")
IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".heic")
MORE_IMAGES = (".avif", ".jfif", ".apng")
_MORE_VIDEOS = (".ts", ".m2ts", ".ogv")
FILE_COLUMNS = ("video", "video_path", "file_name", "image", "image_path", "media_path", "path", "file")
CAPTION_COLUMNS = ("prompt", "caption", "text")
_MANIFESTS = [f"{stem}.{kind}" for stem in ("metadata", "manifest") for kind in ("jsonl", "json", "csv", "tsv")]
LIST_FILES = (*_MANIFESTS, "videos.txt", "prompt.txt", "prompts.txt")
LAYOUTS = "Give a .jsonl, .json or .csv manifest, a videos.txt, or a folder of clips with a .txt beside each."


@dataclass(frozen=True)
class Clip:
    """A video or a still image, which may turn out to be missing or unusable."""

    path: Path
    caption: str
    caption_file: Path | None = field(default=None, compare=False)


@looked_up_once
def read_clips(key: str, path: Path, caption_column: str | None, rules: ReaderRules = CURRENT) -> list[Clip]:
    """Returns the clips that a path or a glob stands for. `key` names the setting in messages."""
    endings = VIDEOS + IMAGES + (_MORE_VIDEOS + MORE_IMAGES if rules.reads_more_images else ())
    try:
        matches = matches_of(key, str(path))
        clips = [clip for match in matches for clip in _in_match(key, match, caption_column, endings)]
    except OSError as error:
        raise unreadable(error.filename or path, error) from None
    if not clips:
        raise Refusal(f"{key}={path} lists no clips. {LAYOUTS}")
    if not any(os.path.isfile(clip.path) for clip in clips):  # noqa: PTH113
        raise Refusal(f"No clip of {key}={path} exists, such as {clips[0].path}. Paths start at the manifest's folder.")
    if not any(clip.caption for clip in clips):
        raise Refusal(f"No clip of {key}={path} has a caption. {LAYOUTS}")
    return clips


def _in_match(key: str, path: Path, caption_column: str | None, endings: tuple[str, ...]) -> Iterable[Clip]:
    if path.is_dir():
        return _in_folder(path, caption_column, endings)
    if not path.name.lower().endswith(endings):
        return _in_file(key, path, caption_column)
    captions = (path.with_suffix(".txt"), path.with_name(f"{path.name}.txt"))
    return [_captioned(path, next((each for each in captions if each.is_file()), None))]


def _captioned(path: Path, caption_file: Path | None) -> Clip:
    return Clip(path, " ".join(filter(None, read_lines(caption_file))) if caption_file else "", caption_file)


def _in_folder(folder: Path, caption_column: str | None, endings: tuple[str, ...]) -> Iterator[Clip]:
    names = {each.name.lower(): each for each in folder.iterdir()}
    manifests = [names[name] for name in (*_MANIFESTS, "videos.txt") if name in names]
    if len(manifests) > 1:
        raise Refusal(f"{folder} has both {manifests[0].name} and {manifests[1].name}. Give one as data.path.")
    if manifests:
        yield from _in_file("data.path", manifests[0], caption_column)
        return
    for name, path in sorted(names.items()):
        if name.startswith(".") or (path.is_dir() and holds_output(path)):
            continue
        if path.is_dir() and not (path.is_symlink() and folder.resolve().is_relative_to(path.resolve())):
            yield from _in_folder(path, caption_column, endings)
        elif name.endswith(endings):
            yield _captioned(path, names.get(f"{path.stem.lower()}.txt") or names.get(f"{name}.txt"))


def _in_file(key: str, path: Path, caption_column: str | None) -> Iterator[Clip]:
    kind = format_of(path)
    if kind == ".txt":
        yield from _in_two_lists(path)
        return
    if kind not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
        raise Refusal(f"{key}={path} is not a manifest. {LAYOUTS}")
    captions = [caption_column] if caption_column else CAPTION_COLUMNS
    with open_reading(path, caption_column) as reading, explaining_damage(reading):
        read = _table_entries if kind in (".csv", ".tsv") else _json_entries
        for where, file, caption in read(reading, captions):
            if file.strip():
                yield Clip(_locate(file, path.parent), " ".join(caption.split()))
            elif caption:
                raise Refusal(f"{where}: this caption names no file. Add the file, or remove the entry.")


def _table_entries(reading: Reading, captions: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    header, rows = separated_rows(reading, FILE_COLUMNS)
    if header is None:
        return
    place = f"{reading.path}, line {header.line}"
    indexes = [header.columns.index(_column(header.columns, names, place)) for names in (FILE_COLUMNS, captions)]
    for where, row in rows:
        file, caption = (document(cell_of(row, index, header, where), where) for index in indexes)
        yield where, file, caption


def _json_entries(reading: Reading, captions: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    for where, record in json_records(reading):
        if not isinstance(record, dict):
            raise Refusal(f'{where}: an entry must look like {{"video": "clip.mp4", "prompt": "a cat"}}.')
        file, caption = (record[_column(list(record), names, where)] for names in (FILE_COLUMNS, captions))
        if isinstance(caption, list):
            if len(caption) > 1:
                raise Refusal(f"{where}: this clip has {len(caption)} captions. Keep one, or give each its own entry.")
            caption = caption[0] if caption else None
        yield where, document(file, where), document(caption, where)


def _column(columns: Sequence[str], names: Sequence[str], where: str) -> str:
    """Returns the column that has the earliest of `names`."""
    found = next(filter(None, (named_columns(columns, name) for name in names)), [])
    if len(found) > 1:
        raise Refusal(f"{where}: {len(found)} columns are called {found[0]!r}. Rename all but one.")
    if not found:
        fix = "Rename the one that names the clips" if names is FILE_COLUMNS else "Name the captions' with data.field"
        raise Refusal(f"{where}: no column is called {one_of(names)}. The columns are: {quoted_names(columns)}. {fix}.")
    return found[0]


def _in_two_lists(videos: Path) -> Iterator[Clip]:
    names = {each.name.lower(): each for each in videos.parent.iterdir() if each != videos}
    prompts = names.get("prompt.txt") or names.get("prompts.txt")
    if prompts is None:
        raise Refusal(f"{videos} needs a prompt.txt beside it, with a caption for each of its lines.")
    files, captions = ([line for line in read_lines(path) if line] for path in (videos, prompts))
    if len(files) != len(captions):
        raise Refusal(
            f"{videos} lists {len(files)} clips and {prompts.name} {len(captions)} captions. Make them match."
        )
    for file, caption in zip(files, captions, strict=True):
        yield Clip(_locate(file, videos.parent), caption)


def _locate(typed: str, folder: Path) -> Path:
    """Returns the file that a manifest's entry names, in whichever form of that name exists.

    Windows writes backslashes and copies a path with quotes, and macOS stores an accent apart from its letter.
    """
    plain = typed.strip().strip('"').replace("\\", "/").replace("\0", "")
    forms = [typed, plain, *(unicodedata.normalize(kind, plain) for kind in ("NFC", "NFD"))]
    found = next((each for each in forms if os.path.isfile(folder / each)), plain)  # noqa: PTH113
    return folder / found
