"""Decides which of the files under a path are data, and records those that are left out."""

import itertools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from primus.data.readers.files import FORMATS, INDEXED, PLAIN_FORMATS, find_under, format_of
from primus.data.readers.lookups import looked_up_once
from primus.errors import Refusal, one_of

WHAT_IS_READ = f"Primus reads {one_of(FORMATS)} files, also compressed as .gz or .zst."
_FORMATS_OF_IDS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow")
IDS_ARE_READ = f"data=tokens reads Megatron's .bin and .idx files, or {one_of(_FORMATS_OF_IDS)} files with input_ids."
_DATASET_SIDE_FILES = ("readme.md", "readme.txt", "license.md", "license.txt", "dataset_infos.json")
# `datasets` writes these files beside the data, in `save_to_disk` and in `map`.
_BESIDE_ARROW = re.compile(r"(dataset_info|dataset_dict|state)\.json|cache-.*\.arrow")
# The words by which Hugging Face's `datasets` tells a split from a file's or a folder's name.
_TRAINING = re.compile(r"(^|[-._/\d])train(ing)?[-._/\d]", re.IGNORECASE)
_HELD_OUT = re.compile(r"(^|[-._/\d])(val|valid|validation|dev|test|testing|eval|evaluation)[-._/\d]", re.IGNORECASE)
_NAMES_SHOWN = 20


@dataclass(frozen=True)
class Source:
    """The files of one entry of `data.path`, or of `data.eval_path`."""

    key: str
    """The config key that names the source, for messages."""
    path: str
    files: tuple[Path, ...]
    skipped: tuple[Path, ...]
    """The files that are not data. An output folder of Primus's is listed in place of its files."""
    other_splits: tuple[Path, ...] = ()
    """The validation and test files beside training files. They are left out, unless the path ends in `**`."""

    def __str__(self) -> str:
        return f"{self.key}={self.path}"

    @property
    def is_indexed(self) -> bool:
        """Returns whether the files are in Megatron's indexed format."""
        return bool(self.files) and self.files[0].suffix == INDEXED[0]

    @property
    def left_out(self) -> list[Path]:
        return sorted({*self.skipped, *self.other_splits} - set(self.files))

    def notes(self) -> list[str]:
        """Returns sentences for the user about the files that were left out, or taken from another split."""
        notes = []
        if self.skipped:
            kind = "Megatron's" if self.is_indexed else "text data"
            notes.append(f"{self}: files that are not {kind} are left out: {self._named(self.skipped)}.")
        if self.other_splits and self.other_splits[0] in self.files:
            notes.append(f"{self} also takes validation or test files: {self._named(self.other_splits)}.")
        elif self.other_splits:
            notes.append(
                f"{self}: validation and test files are left out: {self._named(self.other_splits)}. "
                "data.eval_path evaluates on one, and FOLDER/** takes them all."
            )
        return notes

    def _named(self, files: tuple[Path, ...]) -> str:
        names = (each.relative_to(self.path) if each.is_relative_to(self.path) else each.name for each in files)
        more = f" and {len(files) - _NAMES_SHOWN:,} more" if files[_NAMES_SHOWN:] else ""
        return ", ".join(map(str, itertools.islice(names, _NAMES_SHOWN))) + more

    def changed_meanwhile(self) -> Refusal:
        return Refusal(f"{self} changed while it was being tokenised. Start again once it is written.")

    def holds_no_text(self) -> Refusal:
        return Refusal(f"{self} holds no text: every file or row is empty. Give files with text in them.")


def _ends_in_two_stars(path: str) -> bool:
    return path.endswith("**") and not Path(path).is_dir()


class FileSelection(NamedTuple):
    """Which of the files under a path are read. The defaults are those of a new run."""

    ignored_formats: tuple[str, ...] = ()
    takes_all_splits: Callable[[str], bool] = _ends_in_two_stars
    """The function that says whether a path also stands for validation and test files beside training files."""


@looked_up_once
def find_source(key: str, path: str, selection: FileSelection) -> Source:
    """Returns the files of text or records under a path, in order of their names.

    A path that exists is never taken for a glob.
    """
    found, left_out = find_under(key, path)
    files = _without_side_files([file for file in found if format_of(file) not in (None, *selection.ignored_formats)])
    if not files and any(file.suffix == INDEXED[1] for file in found):
        raise Refusal(f"{key}={path} holds Megatron's .bin and .idx files. Use data=tokens.")
    return _source(key, path, files, [*found, *left_out], WHAT_IS_READ, selection)


@looked_up_once
def find_tokens(key: str, path: str, selection: FileSelection) -> Source:
    """Returns the files of token ids under a path.

    Megatron's files may be named by their prefix, or by either file of a pair. Files of records are taken only if there
    are no Megatron files.
    """
    pair = [Path(path + suffix) for suffix in INDEXED]
    is_prefix = not os.path.lexists(path) and any(map(os.path.lexists, pair))
    found, left_out = (pair, []) if is_prefix else find_under(key, path)
    files = sorted({file.with_suffix(INDEXED[0]) for file in found if file.suffix in INDEXED})
    if files and not any(file.with_suffix(INDEXED[1]).is_file() for file in files) and files[0].is_file():
        raise Refusal(
            f"{files[0]} has no index: {files[0].stem}.idx is missing. Primus does not read a raw .bin of bare ids, "
            "such as nanoGPT's, since it does not say how wide an id is. Write its ids as the column input_ids of a "
            "Parquet file, as docs/reference/data.md shows. If Megatron wrote it, put its .idx beside it."
        )
    for half in (file.with_suffix(suffix) for file in files for suffix in INDEXED):
        if not half.is_file():
            raise Refusal(f"{half} is missing, and Megatron's .bin and .idx files go in pairs. Copy it there too.")
    files = files or _without_side_files([file for file in found if format_of(file) in _FORMATS_OF_IDS])
    others = [file for file in (*found, *left_out) if file.suffix != INDEXED[1]]
    return _source(key, path, files, others, IDS_ARE_READ, selection)


def _without_side_files(files: list[Path]) -> list[Path]:
    """Drops the README, licence and bookkeeping files that come with a dataset's records."""
    if any(format_of(file) == ".arrow" for file in files) and len(files) > 1:
        files = [file for file in files if not _BESIDE_ARROW.fullmatch(file.name)]
    if any(format_of(file) not in PLAIN_FORMATS for file in files) and len(files) > 1:
        files = [file for file in files if file.name.lower() not in _DATASET_SIDE_FILES]
    return files


def _source(key: str, path: str, files: list[Path], found: list[Path], what: str, selection: FileSelection) -> Source:
    if not files:
        holds = f"only files of other types, such as {found[0].name}" if found else "no files"
        raise Refusal(f"{key}={path} has {holds}. {what}")
    skipped, other_splits = sorted(set(found) - set(files)), _other_splits(files)
    if other_splits and not selection.takes_all_splits(path):
        files = sorted(set(files) - set(other_splits))
    return Source(key, path, tuple(files), tuple(skipped), tuple(other_splits))


def _other_splits(files: list[Path]) -> list[Path]:
    """Returns the files that are named as validation or test data, if some other file is named as training data."""
    shared = len(os.path.commonpath([file.parent for file in files]))
    names = {file: str(file)[shared:] for file in files}
    if not any(_TRAINING.search(name) and not _HELD_OUT.search(name) for name in names.values()):
        return []
    return [file for file, name in names.items() if _HELD_OUT.search(name) and not _TRAINING.search(name)]
