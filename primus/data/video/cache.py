"""The cache of latents and text embeddings, and `clips.json`, which says what a run takes from it.

Each entry is a file of its own, named for all that decides its content and renamed into place once whole. So
work that was cut off goes on where it stood, and two jobs can fill one cache at once.
"""

import contextlib
import hashlib
import json
import math
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from primus.config.places import latents_cache
from primus.config.schema import RunConfig
from primus.data.loaders import WITH_CONTENTS
from primus.data.order import shuffled
from primus.data.rank_group import RankGroup
from primus.data.readers.files import stamp
from primus.data.video import IMAGES, Clip, eval_clips, prompts_of, require_most_clips, training_clips, unused_files
from primus.data.video.frames import MISSING, Frames, Unusable, is_hdr, read_frames
from primus.data.video.shapes import FRAME_STRIDE, Shape
from primus.errors import RunFailure
from primus.io.digests import digest_of
from primus.plugins import source_of, task_of

FORMAT_VERSION = 1
LISTING = "clips.json"
Floats = NDArray[np.float32]
T = TypeVar("T")
R = TypeVar("R")
Entry = dict[str, Any]
_UNUSED = {"caption": "", "problem": "left out, as neither a listed clip nor its caption", "detail": ""}
NAMES_SHOWN = 5


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *parts]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Cache:
    config: RunConfig
    encoders: Path
    fingerprint: str

    @classmethod
    def of(cls, config: RunConfig, encoders: Path) -> "Cache":
        files = sorted(file for part in ("vae", "text_encoder", "tokenizer") for file in (encoders / part).iterdir())
        return cls(config, encoders, digest(*map(stamp, files)))

    def latents_file(self, clip: Path) -> Path:
        data = self.config.data
        key = (stamp(clip), data.frames, data.height, data.width, data.fps, data.min_frames, data.buckets)
        first = self._file(*key)
        if data.reader_version > 2 and not clip.name.lower().endswith(IMAGES) and is_hdr(clip):
            return self._file(*key, 3)
        # The reader versions agree on a JPEG, and on an mp4 whose end is not reached.
        frames = {".jpg": 1, ".jpeg": 1, ".mp4": (data.frames - 1) // FRAME_STRIDE + 1}.get(clip.suffix.lower())
        if data.reader_version == 1 or (frames and (cached_shape(first) or ())[1:2] == (frames,)):
            return first
        return self._file(*key, 2)  # version 3 differs from 2 only in HDR

    def text_file(self, caption: str) -> Path:
        return self._file(caption)

    def _file(self, *key: object) -> Path:
        name = digest(*key)
        return latents_cache(self.config) / self.fingerprint / name[:2] / f"{name}.npy"


def cached_shape(file: Path) -> tuple[int, ...] | None:
    """None for an entry that is missing or cut short."""
    try:
        return tuple(np.load(file, mmap_mode="r").shape)
    except (OSError, ValueError, EOFError):
        return None


def store(file: Path, values: Floats) -> None:
    draft = file.with_name(f".{uuid.uuid4().hex}.npy")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as opened:
            np.save(opened, values)
            opened.write(_checksum(values))  # numpy reads no further than the values
        draft.replace(file)
    except OSError as error:
        raise unwritable(file.parent, error) from None


def unwritable(folder: Path, error: OSError) -> RunFailure:
    return RunFailure(
        f"cannot write the cache in {folder}: {error.strerror or error}. "
        "Set data.cache_dir to a writable folder with room for it."
    )


def load(file: Path | str) -> Floats:
    try:
        with Path(file).open("rb") as opened:
            values, checksum = np.load(opened), opened.read()
    except (OSError, ValueError, EOFError):
        raise RunFailure(f"cannot read {file}. Every node must see data.cache_dir; resume to fill it again.") from None
    if checksum == _checksum(values) if checksum else values.any():  # the first entries had no checksum
        return values
    with contextlib.suppress(OSError):
        Path(file).unlink()
    raise RunFailure(f"the cache's entry {file} was damaged. Resume, and it is encoded again.")


def _checksum(values: Floats) -> bytes:
    return zlib.crc32(values.tobytes(), 1).to_bytes(4, "little")


def fingerprint_of(entries: list[Entry], encoders: str | None = None) -> str:
    """Tells the training clips and their encoders by content, so that the files may move."""
    described = digest([(each["bytes"], each["caption"], each["shape"]) for each in entries])
    contents = [each.get("content") for each in entries]  # an earlier release's listing has none
    return described + WITH_CONTENTS + digest(contents, encoders) if all(contents) else described


@dataclass(frozen=True)
class Encoded:
    shape: tuple[int, ...]
    """Of the latents. Clips of one shape make a bucket."""
    latents: Callable[[], Floats]
    text: Callable[[], Floats]
    """The caption's embedding, without its padding."""


@dataclass(frozen=True)
class Clips:
    training: Sequence[Encoded]
    held_out: Sequence[Encoded]
    no_caption: Floats
    """The embedding of an empty caption."""
    longest_text: int
    fingerprint: str


def cached_clips(config: RunConfig) -> Clips:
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

    def encoded(entries: list[dict[str, Any]]) -> list[Encoded]:
        return [
            Encoded(tuple(each["shape"]), partial(load, each["latents"]), partial(load, each["text"]))
            for each in entries
        ]

    no_caption = load(listing["no_caption"])
    longest = max(len(no_caption), *(each["text_rows"] for each in (*training, *held_out)))
    return Clips(encoded(training), encoded(held_out), no_caption, longest, fingerprint)


class Encoders(Protocol):
    """Each loads its weights when it is first called, so a full cache loads none."""

    def text(self, caption: str) -> Floats: ...

    def latents(self, frames: Frames) -> Floats: ...


def fill_cache(cache: Cache, encoders: Encoders, share: RankGroup) -> Entry | None:
    """Returns the content of `clips.json`, for a run that has clips."""
    config = cache.config
    has_clips = task_of(config).reads_data and not source_of(config).is_synthetic
    training, held_out = (training_clips(config.data), eval_clips(config.data)) if has_clips else ([], [])
    clips = [*training, *held_out]

    def embed(caption: str) -> int:
        if (shape := cached_shape(cache.text_file(caption))) is None:
            store(cache.text_file(caption), embedding := encoders.text(caption))
            return len(embedding)
        return shape[0]

    texts = [*(clip.caption for clip in clips), *prompts_of(config), config.generate.negative_prompt, ""]
    texts = list(dict.fromkeys(texts))
    rows = dict(zip(texts, _divided("encoding captions", texts, embed, share), strict=True))
    if not has_clips:
        return None
    entries = _divided("encoding clips", clips, lambda clip: _entry(clip, cache, encoders, rows), share)
    unused = [{"file": str(file), **_UNUSED} for file in unused_files(config.data, clips)] if share.rank == 0 else []
    listing = {
        "clips": [each for each in entries[: len(training)] if "shape" in each],
        "eval_clips": [each for each in entries[len(training) :] if "shape" in each],
        "left_out": [*(each for each in entries if "shape" not in each), *unused],
        "encoders": share.gather(_content_of_encoders(cache) if share.rank == 0 else None)[0],
        "no_caption": str(cache.text_file("")),
    }
    _summarise(config, listing, share)
    return listing


def _content_of_encoders(cache: Cache) -> str | None:
    """Returns None for the tiny random ones, which follow from the model's sizes."""
    if not cache.config.model.video.encoders:
        return None
    files = sorted(file for part in ("vae", "text_encoder") for file in (cache.encoders / part).glob("*.safetensors"))
    return digest(*(digest_of(file).content for file in files))


def require_clips(config: RunConfig, listing: Entry) -> None:
    for key, name in (("path", "clips"), ("eval_path", "eval_clips")):
        if getattr(config.data, key) and not listing[name]:
            raise RunFailure(f"no clip of data.{key} can be used. {(config.folder / LISTING)} says why.")
    training = {str(clip.path) for clip in training_clips(config.data)}
    lost = {Path(each["file"]): each["problem"] for each in listing["left_out"] if each["file"] in training}
    require_most_clips(config.data, lost, len(training))


def _divided(doing: str, items: Sequence[T], work: Callable[[T], R], share: RankGroup) -> list[R]:
    mine = []
    for start in range(0, len(items), share.size):
        mine += [work(item) for item in items[start + share.rank : start + share.rank + 1]]
        share.progress(doing, min(start + share.size, len(items)), len(items))
    everyone = share.gather(mine)
    return [everyone[index % share.size][index // share.size] for index in range(len(items))]


def _entry(clip: Clip, cache: Cache, encoders: Encoders, text_rows: dict[str, int]) -> Entry:
    entry: Entry = {"file": str(clip.path), "caption": clip.caption}
    try:
        size = clip.path.stat().st_size
    except OSError:
        return entry | {"problem": MISSING, "detail": ""}
    if not clip.caption:
        return entry | {"problem": "without a caption", "detail": ""}
    file = cache.latents_file(clip.path)
    if (shape := cached_shape(file)) is None:
        try:
            latents = encoders.latents(read_frames(cache.config, clip.path))
        except Unusable as unusable:
            return entry | {"problem": unusable.kind, "detail": unusable.detail}
        store(file, latents)
        shape = latents.shape
    text = {"text": str(cache.text_file(clip.caption)), "text_rows": text_rows[clip.caption]}
    return entry | {
        "bytes": size,
        "content": digest_of(clip.path).content,
        "shape": list(shape),
        "latents": str(file),
        **text,
    }


def _summarise(config: RunConfig, listing: Entry, share: RankGroup) -> None:
    stride, usable = config.model.video.vae_stride, [*listing["clips"], *listing["eval_clips"]]
    shapes = Counter(tuple(each["shape"][1:]) for each in usable)
    buckets = [
        f"{count:,} x {Shape((frames - 1) * FRAME_STRIDE + 1, height * stride, width * stride)}"
        for (frames, height, width), count in shapes.most_common()
    ]
    total = len(usable) + sum(each["problem"] != _UNUSED["problem"] for each in listing["left_out"])
    share.say(
        f"{len(usable):,} of {total:,} clips are used, each from its start at {config.data.fps:g} frames a second: "
        f"{', '.join(buckets) or 'none'}."
    )
    for problem, count in Counter(each["problem"] for each in listing["left_out"]).items():
        entries = [each for each in listing["left_out"] if each["problem"] == problem][:NAMES_SHOWN]
        names = ", ".join(each["file"] + (each["detail"] and f" ({each['detail']})") for each in entries)
        more = f", and {count - len(entries):,} more in {LISTING}" if count > len(entries) else ""
        noun = "file" if problem == _UNUSED["problem"] else "clip"
        share.say(f"{count:,} {noun}{' is' if count == 1 else 's are'} {problem}: {names}{more}.", warning=True)
