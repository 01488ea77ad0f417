"""Reads a run's `clips.json`, which lists its clips with their files in the cache, and the clips that were left out."""

import contextlib
import json
import math
import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from primus.config.schema import RunConfig
from primus.data.loaders.identity import WITH_CONTENTS
from primus.data.order import shuffled
from primus.data.video.batch import LATENTS, TEXT
from primus.data.video.cache import digest, load, load_all
from primus.data.video.clips import require_most_clips, training_clips
from primus.data.video.frames import Unusable, read_frames
from primus.data.video.loader import Clips, Encoded
from primus.errors import RunFailure
from primus.io.digests import digest_of
from primus.io.files import read_json

LISTING = "clips.json"
Entry = dict[str, Any]
CONDITIONING = "conditioning"
"""The key for any conditioning besides `text`. A clip has it in its entry, and the empty caption at the top."""
_NEW_CLIPS_TRIED = 3


def fingerprint_of(entries: list[Entry], encoders: str | None = None) -> str:
    """Returns a hash of the training clips and their encoders. It goes by content, so that the files may move."""
    described = digest([(each["bytes"], each["caption"], each["shape"]) for each in entries])
    contents = [each.get("content") for each in entries]  # an earlier release's listing has none
    return described + WITH_CONTENTS + digest(contents, encoders) if all(contents) else described


def cached_clips(config: RunConfig) -> Clips:
    """Returns the listed clips, of which `data.holdout` are held out unless the run has `data.eval_path`."""
    listing = json.loads((config.folder / LISTING).read_bytes())
    training, held_out = listing["clips"], listing["eval_clips"]
    fingerprint = fingerprint_of(training, listing.get("encoders"))
    if config.data.holdout and not held_out:
        if len(training) < 2:
            raise RunFailure("one clip is too few to hold some out. Add clips, or set eval.every=0.")
        count = min(math.ceil(config.data.holdout * len(training)), len(training) - 1)
        chosen = {shuffled(index, len(training), "holdout") for index in range(count)}
        held_out = [training[index] for index in sorted(chosen)]
        training = [each for index, each in enumerate(training) if index not in chosen]

    no_caption = load_all(_conditioning_files(listing, "no_caption"))
    longest = max(len(no_caption[TEXT]), *(each["text_rows"] for each in (*training, *held_out)))
    return Clips(list(map(_encoded, training)), list(map(_encoded, held_out)), no_caption, longest, fingerprint)


def _encoded(entry: Entry) -> Encoded:
    return Encoded(tuple(entry["shape"]), partial(load, entry[LATENTS]), partial(load_all, _conditioning_files(entry)))


def _conditioning_files(entry: Entry, text_key: str = TEXT) -> dict[str, str]:
    return {TEXT: entry.get(text_key, "")} | entry.get(CONDITIONING, {})


def listed_files(run: Path) -> set[str]:
    """Returns the names of the cache's files that the run in that folder has listed."""
    listing = read_json(run / LISTING) or {}
    files = list(_conditioning_files(listing, "no_caption").values())
    for entry in (*listing.get("clips", ()), *listing.get("eval_clips", ())):
        files += [entry.get(LATENTS, ""), *_conditioning_files(entry).values()]
    return {Path(each).name for each in files if each}


def require_clips(config: RunConfig, listing: Entry) -> None:
    """Fails a run that has no usable clip, or has lost too many."""
    for key, name in (("path", "clips"), ("eval_path", "eval_clips")):
        if getattr(config.data, key) and not listing[name]:
            raise RunFailure(f"no clip of data.{key} can be used. {(config.folder / LISTING)} says why.")
    training = {str(clip.path) for clip in training_clips(config.data)}
    lost = {Path(each["file"]): each["problem"] for each in listing["left_out"] if each["file"] in training}
    require_most_clips(config.data, lost, len(training))


def clips_differ(config: RunConfig, fingerprint: str) -> bool:
    """Returns whether the data's clips are certain to differ from those that a checkpoint's fingerprint stands for."""
    listing = read_json(config.folder / LISTING) or {}
    if not (used := listing.get("clips")) or fingerprint_of(used, listing.get("encoders")) != fingerprint:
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
