"""The clips that `data.path` and `data.eval_path` name, and the files and folders around them."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from primus.config.schema.data import Data
from primus.data.readers.files import find_all, listed_paths, matches_of
from primus.data.versions import rules_of
from primus.data.video.manifests import LAYOUTS, LIST_FILES, Clip, read_clips
from primus.errors import Refusal


def training_clips(data: Data) -> list[Clip]:
    if not data.path:
        raise Refusal(f"data=video needs data.path. {LAYOUTS}")
    paths = map(Path, listed_paths(data))
    return [clip for path in paths for clip in read_clips("data.path", path, data.field, rules_of(data))]


def eval_clips(data: Data) -> list[Clip]:
    return read_clips("data.eval_path", Path(data.eval_path), data.field, rules_of(data)) if data.eval_path else []


def unused_files(data: Data, clips: Sequence[Clip]) -> list[Path]:
    """Returns the files in the given folders that are not a clip, a caption or a manifest."""
    given = [each for path in (*listed_paths(data), data.eval_path) if path for each in matches_of("data.path", path)]
    used = {os.path.normpath(file) for clip in clips for file in (clip.path, clip.caption_file) if file}
    files = {file for path in given if path.is_dir() for file in find_all(path)}
    return sorted(file for file in files if os.path.normpath(file) not in used and file.name.lower() not in LIST_FILES)


def folders_of(data: Data) -> list[Path]:
    """Returns every folder that a rank reads clips or manifests from."""
    given = [each for path in (*listed_paths(data), data.eval_path) if path for each in matches_of("data.path", path)]
    files = [clip.path for clip in (*training_clips(data), *eval_clips(data))]
    folders = {path if path.is_dir() else path.parent for path in given}
    folders |= {each.parent for file in files for each in (file, file.resolve()) if os.path.isfile(each)}  # noqa: PTH113
    return sorted(folder for folder in folders if not folders & set(folder.parents))


def require_most_clips(data: Data, problems: Mapping[Path, str], total: int) -> None:
    """Refuses data of which too many clips cannot be used. A run that an earlier release began goes on without them."""
    if (fraction := len(problems) / total) > data.max_left_out and rules_of(data).enforces_max_left_out:
        file, problem = next(iter(problems.items()))
        raise Refusal(
            f"{len(problems):,} of the {total:,} clips of data.path cannot be used: {file} is {problem}. "
            f"Mend or remove them, or set data.max_left_out={math.ceil(fraction * 100) / 100} to go on without them."
        )
