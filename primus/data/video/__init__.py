"""Video clips and still images with their captions, listed in a manifest or found in a folder."""

import contextlib
import math
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from primus.config.schema import Config, RunConfig
from primus.config.schema.training import Data
from primus.data.base import DataSource, Loader
from primus.data.conversations import as_text, stated_prompts
from primus.data.readers.documents import explaining_damage, open_reading, read_lines
from primus.data.readers.files import find_all, format_of, holds_output, listed_paths, matches_of, unreadable
from primus.data.readers.json_values import json_records
from primus.data.readers.lookups import looked_up_once
from primus.data.readers.separated import cell_of, separated_rows
from primus.data.readers.text_files import Reading, document, named_columns, quoted_names
from primus.errors import Refusal, one_of
from primus.io.digests import digest_of
from primus.io.files import read_json
from primus.plugins import source_of, task_of

_NEW_CLIPS_TRIED = 3
VIDEOS = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mpeg", ".mts", ".3gp", ".wmv", ".flv")
IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".heic")
MORE_IMAGES = (".avif", ".jfif", ".apng")
_MEDIA = {1: VIDEOS + IMAGES, 2: (*VIDEOS, ".ts", ".m2ts", ".ogv", *IMAGES, *MORE_IMAGES)}
"""The endings that each reader version takes for a clip."""
FILE_COLUMNS = ("video", "video_path", "file_name", "image", "image_path", "media_path", "path", "file")
CAPTION_COLUMNS = ("prompt", "caption", "text")
_MANIFESTS = [f"{stem}.{kind}" for stem in ("metadata", "manifest") for kind in ("jsonl", "json", "csv", "tsv")]
_LISTS = (*_MANIFESTS, "videos.txt", "prompt.txt", "prompts.txt")
_LAYOUTS = "Give a .jsonl, .json or .csv manifest, a videos.txt, or a folder of clips with a .txt beside each."
SAMPLES_IN_TRAINING = 2


class VideoClips(DataSource):
    name, modality, holds_out, preprocesses_on = "video", "video", True, "ranks"
    keys = ("path", "field", "eval_path", "min_frames", "buckets", "max_left_out")

    def check(self, config: RunConfig, *, offline: bool) -> None:
        data = config.data
        training, evaluation = training_clips(data), eval_clips(data)
        if shared := {clip.path for clip in training} & {clip.path for clip in evaluation}:
            raise Refusal(f"{min(shared)} is in both data.path and data.eval_path. Take it out of one.")
        if config.eval.every and not (data.holdout or evaluation):
            raise Refusal("eval.every is set, but data.holdout=0 leaves nothing to evaluate on. Set data.holdout=0.01.")
        lost = {clip.path: "without a caption" for clip in training if not clip.caption}
        lost |= {clip.path: "missing" for clip in training if not os.path.isfile(clip.path)}  # noqa: PTH113
        require_most_clips(data, lost, len(training))

    def inputs(self, config: RunConfig) -> list[str | None]:
        return [*super().inputs(config), *map(str, folders_of(config.data))]

    def look_up(self, config: Config) -> None:
        training_clips(config.data)
        eval_clips(config.data)

    def would_hold_out_seen(self, config: RunConfig, parent: RunConfig, position: dict[str, Any]) -> bool:
        """Clips are held out by their place in the list, so any other list holds out others."""
        own = [clip.path for clip in training_clips(config.data)]
        try:
            theirs = [clip.path for clip in training_clips(parent.data)]
        except Refusal:  # they are gone, or have moved
            return False
        if set(own).isdisjoint(theirs):
            return False
        return own != theirs or _clips_differ(parent, position["identity"]["fingerprint"])

    def check_unchanged(self, config: RunConfig, trained: Data, fingerprint: str) -> None:
        from primus.data.loaders import changed_clips

        if _clips_differ(config, fingerprint):
            raise changed_clips()

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        from primus.data.video.cache import cached_clips
        from primus.data.video.loader import VideoLoader

        return VideoLoader(config, dp_rank, cached_clips(config))


def require_most_clips(data: Data, problems: Mapping[Path, str], total: int) -> None:
    """Refuses data of which too many clips cannot be used. A run that an earlier release began goes on without them."""
    if (share := len(problems) / total) > data.max_left_out and data.reader_version > 2:
        file, problem = next(iter(problems.items()))
        raise Refusal(
            f"{len(problems):,} of the {total:,} clips of data.path cannot be used: {file} is {problem}. "
            f"Mend or remove them, or set data.max_left_out={math.ceil(share * 100) / 100} to go on without them."
        )


def _clips_differ(config: RunConfig, fingerprint: str) -> bool:
    from primus.data.video import cache as latents
    from primus.data.video.frames import Unusable, read_frames

    listing = read_json(config.folder / latents.LISTING) or {}
    if not (used := listing.get("clips")) or latents.fingerprint_of(used, listing.get("encoders")) != fingerprint:
        return False
    by = "content" if "content" in used[0] and config.runs_here else "bytes"  # a login node reads no clips
    unmatched, new = Counter((each[by], each["caption"]) for each in used), []
    for clip in (each for each in training_clips(config.data) if each.caption and os.path.isfile(each.path)):  # noqa: PTH113
        key = digest_of(clip.path).content if by == "content" else clip.path.stat().st_size, clip.caption
        if unmatched[key]:
            unmatched[key] -= 1
        else:
            new.append(clip.path)
    if unmatched.total():
        return True
    for path in sorted(new, key=os.path.getctime)[-_NEW_CLIPS_TRIED:]:  # most were left out before, as unusable
        with contextlib.suppress(Unusable):
            read_frames(config, path)
            return True
    return False


@dataclass(frozen=True)
class Clip:
    """A video or a still image, which may turn out to be missing or unusable."""

    path: Path
    caption: str
    caption_file: Path | None = field(default=None, compare=False)


def training_clips(data: Data) -> list[Clip]:
    if not data.path:
        raise Refusal(f"data=video needs data.path. {_LAYOUTS}")
    paths = map(Path, listed_paths(data))
    return [clip for path in paths for clip in read_clips("data.path", path, data.field, data.reader_version)]


def eval_clips(data: Data) -> list[Clip]:
    return read_clips("data.eval_path", Path(data.eval_path), data.field, data.reader_version) if data.eval_path else []


def unused_files(data: Data, clips: Sequence[Clip]) -> list[Path]:
    """Those in the given folders that are no clip, caption or manifest."""
    given = [each for path in (*listed_paths(data), data.eval_path) if path for each in matches_of("data.path", path)]
    used = {os.path.normpath(file) for clip in clips for file in (clip.path, clip.caption_file) if file}
    files = {file for path in given if path.is_dir() for file in find_all(path)}
    return sorted(file for file in files if os.path.normpath(file) not in used and file.name.lower() not in _LISTS)


def folders_of(data: Data) -> list[Path]:
    """Every folder that a rank reads clips or manifests from."""
    given = [each for path in (*listed_paths(data), data.eval_path) if path for each in matches_of("data.path", path)]
    files = [clip.path for clip in (*training_clips(data), *eval_clips(data))]
    folders = {path if path.is_dir() else path.parent for path in given}
    folders |= {each.parent for file in files for each in (file, file.resolve()) if os.path.isfile(each)}  # noqa: PTH113
    return sorted(folder for folder in folders if not folders & set(folder.parents))


@looked_up_once
def read_clips(key: str, path: Path, caption_column: str | None, version: int = Data.reader_version) -> list[Clip]:
    try:
        matches = matches_of(key, str(path))
        clips = [clip for match in matches for clip in _in_match(key, match, caption_column, _MEDIA[min(version, 2)])]
    except OSError as error:
        raise unreadable(error.filename or path, error) from None
    if not clips:
        raise Refusal(f"{key}={path} lists no clips. {_LAYOUTS}")
    if not any(os.path.isfile(clip.path) for clip in clips):  # noqa: PTH113
        raise Refusal(f"No clip of {key}={path} exists, such as {clips[0].path}. Paths start at the manifest's folder.")
    if not any(clip.caption for clip in clips):
        raise Refusal(f"No clip of {key}={path} has a caption. {_LAYOUTS}")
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
        raise Refusal(f"{key}={path} is not a manifest. {_LAYOUTS}")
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
    """The earlier of `names` beats the later."""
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
    """Windows writes backslashes and copies a path with quotes; macOS stores an accent apart from its letter."""
    plain = typed.strip().strip('"').replace("\\", "/").replace("\0", "")
    spellings = [typed, plain, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]
    found = next((each for each in spellings if os.path.isfile(folder / each)), plain)  # noqa: PTH113
    return folder / found


def prompts_of(config: RunConfig) -> list[str]:
    """Empty for a run that generates nothing."""
    generate = config.generate
    if task_of(config).reads_data and not generate.every:
        return []
    prompts = list(map(as_text, stated_prompts(config)))
    if not (prompts or generate.prompts) and not source_of(config).is_synthetic:
        prompts = list(dict.fromkeys(clip.caption for clip in training_clips(config.data) if clip.caption))
        prompts = prompts[:SAMPLES_IN_TRAINING]
    if not prompts:
        raise Refusal('There is no prompt to generate from. Give generate.prompt="...", or a file as generate.prompts.')
    return prompts
