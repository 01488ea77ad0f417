"""Decides which of reader version 1's latents a run of version 2 was given, in place of its own."""

from pathlib import Path


def is_same_as_in_version_1(clip: Path, cached_shape: tuple[int, ...] | None, whole_frames: int) -> bool:
    """Returns whether both versions read the clip alike: it is a JPEG, or an mp4 whose end was not reached."""
    frames = {".jpg": 1, ".jpeg": 1, ".mp4": whole_frames}.get(clip.suffix.lower())
    return bool(frames and cached_shape and cached_shape[1:2] == (frames,))
