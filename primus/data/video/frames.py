"""Reads a video or an image as the frames of its bucket, and writes frames as an mp4."""

import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from primus.config.schema import RunConfig
from primus.data.video.buckets import bucket_length, bucket_size, fewest_frames
from primus.data.video.manifest import IMAGES

Frames = NDArray[np.uint8]
"""`[frames, height, width, 3]`."""

MISSING, UNREADABLE, TOO_SHORT = "missing", "unreadable", "too short"
_FORMATS = "mov,matroska,avi,gif,mpeg,mpegts,asf,flv,ogg"
"""Not the playlists that FFmpeg also reads, which name other files and addresses."""


class Unusable(Exception):
    def __init__(self, kind: str, detail: str = "") -> None:
        self.kind, self.detail = kind, detail


def read_frames(config: RunConfig, path: Path) -> Frames:
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises for a name that is too long)
        raise Unusable(MISSING)
    if path.suffix.lower() in IMAGES:
        image = read_image(path)
        return np.asarray(fit(image, *bucket_size(config, image.width / image.height)))[None]
    try:
        frames = list(_resampled(config, path))
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Unusable(UNREADABLE, getattr(error, "strerror", None) or str(error)) from None
    if not frames:
        raise Unusable(UNREADABLE, "it has no video frames")
    if (length := bucket_length(config, len(frames))) is None:
        raise Unusable(TOO_SHORT, f"{len(frames)} of {fewest_frames(config)} frames at data.fps={config.data.fps:g}")
    return np.stack(frames[:length])


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Unusable(UNREADABLE, getattr(error, "strerror", None) or "it is not an image that Pillow reads") from None


def fit(image: Image.Image, height: int, width: int) -> Image.Image:
    """Scaled to cover the size, and cropped at the centre."""
    return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)


def _resampled(config: RunConfig, path: Path) -> Iterator[Frames]:
    """The frame that a player shows at each tick of `data.fps`, from the start."""
    with av.open(f"file:{path}", metadata_errors="ignore", options={"format_whitelist": _FORMATS}) as container:
        if not container.streams.video:
            return
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        ticks, size = 0, None
        for frame, end in _with_end_times(container.decode(stream), stream.average_rate or Fraction(25)):
            shown = None
            # A file's clock is rounded, often to the millisecond.
            while ticks < config.data.frames and ticks / config.data.fps < end - 1e-3:
                if shown is None:
                    image = _upright(frame, stream.sample_aspect_ratio)
                    size = size or bucket_size(config, image.width / image.height)
                    shown = np.asarray(fit(image, *size))
                ticks += 1
                yield shown
            if ticks == config.data.frames:
                return


def _with_end_times(frames: Iterator[av.VideoFrame], rate: Fraction) -> Iterator[tuple[av.VideoFrame, float]]:
    """By each frame's own time, since a phone's rate varies within a clip."""
    if (previous := next(frames, None)) is None:
        return
    start, now = previous.time or 0.0, 0.0
    for frame in frames:
        now = now + 1 / rate if frame.time is None else frame.time - start
        yield previous, now
        previous = frame
    yield previous, now + 1 / rate


def _upright(frame: av.VideoFrame, pixel_ratio: Fraction | None) -> Image.Image:
    image: Image.Image = frame.to_image()
    if pixel_ratio and pixel_ratio != 1:
        image = image.resize((max(1, round(image.width * pixel_ratio)), image.height))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def write_mp4(path: Path, frames: Frames, fps: float) -> None:
    """H.264 in yuv420p, which every player and browser takes. The file appears once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    with av.open(f"file:{draft}", "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options={"crf": "16"})
        stream.height, stream.width, stream.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    draft.replace(path)
