"""The cache of latents and conditioning.

Each array is a file of its own, named for all that decides its content and renamed into place once whole. So
work that was cut off goes on where it stood, and two jobs can fill one cache at once.
"""

import contextlib
import hashlib
import json
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from primus.config.places import latents_cache
from primus.config.schema import RunConfig
from primus.data.readers.files import stamp
from primus.data.versions import rules_of
from primus.data.video.batch import LATENTS, TEXT
from primus.data.video.family import diffusion_family
from primus.data.video.frames import is_hdr
from primus.data.video.manifests import IMAGES
from primus.errors import RunFailure
from primus.io.files import atomic_file

FORMAT_VERSION = 1
_TONE_MAPPED = (3,)
"""Ends the key of an HDR clip that was mapped to the standard range."""
Floats = NDArray[np.float32]
Arrays = dict[str, Floats]


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *parts]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Cache:
    """Says which file holds each array that one set of encoders makes."""

    config: RunConfig
    encoders: Path
    """The folder of the diffusers pipeline whose encoders are used."""
    fingerprint: str

    @classmethod
    def of(cls, config: RunConfig, encoders: Path) -> "Cache":
        parts = diffusion_family(config).encoder_parts(config.model)
        files = sorted(file for part in parts for file in (encoders / part).iterdir())
        return cls(config, encoders, digest(*map(stamp, files)))

    def clip_files(self, clip: Path) -> dict[str, Path]:
        """Returns the files of a clip's latents, and of the conditioning that is made of the clip, by name."""
        family, latents = diffusion_family(self.config), self._latents_file(clip)
        names = family.clip_conditioning(self.config.model, family.latent_shape(self.config))
        return {LATENTS: latents} | {name: self._file(latents.stem, name) for name in names}

    def caption_files(self, caption: str) -> dict[str, Path]:
        """Returns the files of the conditioning that is made of a caption, by name."""
        names = diffusion_family(self.config).caption_conditioning(self.config.model)
        return {name: self._file(caption) if name == TEXT else self._file(caption, name) for name in names}

    def _latents_file(self, clip: Path) -> Path:
        data, rules = self.config.data, rules_of(self.config.data)
        key = (stamp(clip), data.frames, data.height, data.width, data.fps, data.min_frames, data.buckets)
        if rules.tone_maps_hdr and not clip.name.lower().endswith(IMAGES) and is_hdr(clip):
            return self._file(*key, *_TONE_MAPPED)
        if rules.adopts_latents:
            first, whole = self._file(*key), diffusion_family(self.config).latent_shape(self.config)[1]
            if rules.adopts_latents(clip, cached_shape(first), whole):
                return first
        return self._file(*key, *rules.cache_key_suffix)

    def _file(self, *key: object) -> Path:
        name = digest(*key)
        return latents_cache(self.config) / self.fingerprint / name[:2] / f"{name}.npy"


def cached_shape(file: Path) -> tuple[int, ...] | None:
    """Returns the shape of a cached array, or None if its file is missing or cut short."""
    try:
        return tuple(np.load(file, mmap_mode="r").shape)
    except (OSError, ValueError, EOFError):
        return None


def store(file: Path, values: Floats) -> None:
    draft = file.with_name(f".{uuid.uuid4().hex}.npy")  # `cache prune` knows a draft by this name
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(file, draft=draft, flush=False), draft.open("wb") as opened:
            np.save(opened, values)
            opened.write(_checksum(values))  # numpy reads no further than the values
    except OSError as error:
        raise unwritable(file.parent, error) from None


def unwritable(folder: Path, error: OSError) -> RunFailure:
    return RunFailure(
        f"cannot write the cache in {folder}: {error.strerror or error}. "
        "Set data.cache_dir to a writable folder with room for it."
    )


def load(file: Path | str) -> Floats:
    """Returns a cached array. A damaged file is removed, so that a resume encodes it again."""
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


def load_all(files: Mapping[str, Path | str]) -> Arrays:
    return {name: load(file) for name, file in files.items()}


def _checksum(values: Floats) -> bytes:
    return zlib.crc32(values.tobytes(), 1).to_bytes(4, "little")
