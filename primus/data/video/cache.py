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
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primus.config.places import latents_cache
from primus.config.schema import RunConfig
from primus.data.files import stamp
from primus.data.order import shuffled
from primus.data.video.shapes import FRAME_STRIDE
from primus.errors import RunFailure

FORMAT_VERSION = 1
LISTING = "clips.json"
Floats = NDArray[np.float32]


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
        # The reader versions agree on a JPEG, and on an mp4 whose end is not reached.
        frames = {".jpg": 1, ".jpeg": 1, ".mp4": (data.frames - 1) // FRAME_STRIDE + 1}.get(clip.suffix.lower())
        if data.reader_version == 1 or (frames and (cached_shape(first) or ())[1:2] == (frames,)):
            return first
        return self._file(*key, data.reader_version)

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


def read_listing(config: RunConfig) -> dict[str, Any]:
    return json.loads((config.folder / LISTING).read_bytes())


def fingerprint_of(entries: list[dict[str, Any]]) -> str:
    """Not by path or time, so that the files may move."""
    return digest([(each["bytes"], each["caption"], each["shape"]) for each in entries])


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
    listing = read_listing(config)
    training, held_out = listing["clips"], listing["eval_clips"]
    fingerprint = fingerprint_of(training)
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
