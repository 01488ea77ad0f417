"""Reads a video or an image as the frames of its bucket, and writes frames as an mp4."""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence

from primus.config.schema import RunConfig
from primus.data.versions import CURRENT, ReaderRules, rules_of
from primus.data.video.manifests import IMAGES, MORE_IMAGES
from primus.data.video.shapes import bucket_length, bucket_size, fewest_frames
from primus.io.files import atomic_file

Frames = NDArray[np.uint8]
"""A clip's pixels in RGB: `[frames, height, width, 3]`."""
Shown = Generator[tuple[Callable[[], Image.Image], float], None, None]
"""Each frame of a file, made only if it is asked for, and the second at which it gives way to the next."""

_USUAL_MILLISECONDS = 100
"""The duration that browsers give a frame that states none."""
MISSING, UNREADABLE, TOO_SHORT = "missing", "unreadable", "too short"
_FORMATS = "mov,matroska,avi,gif,mpeg,mpegts,asf,flv,ogg"
"""The containers that are read. FFmpeg's playlists are left out, since they name other files and addresses."""
_HDR_TRANSFERS = (16, 18)
"""PQ and HLG, as ITU-T H.273 numbers them. Phones record HLG by default."""


class Unusable(Exception):
    """A clip that is left out, with the kind of problem that it has."""

    def __init__(self, kind: str, detail: str = "") -> None:
        self.kind, self.detail = kind, detail


def read_frames(config: RunConfig, path: Path) -> Frames:
    """Returns a clip's frames at the size and length of its bucket, or raises `Unusable`."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises for a name that is too long)
        raise Unusable(MISSING)
    rules = rules_of(config.data)
    is_image = path.suffix.lower() in IMAGES + (MORE_IMAGES if rules.reads_more_images else ())
    if is_image and not (rules.reads_more_images and _is_animated(path)):
        image = read_image(path, rules)
        return np.asarray(fit(image, *bucket_size(config, image.width / image.height)))[None]
    try:
        with contextlib.closing(_animation(path) if is_image else _video(path, rules)) as shown:
            frames = list(_resampled(config, shown))
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Unusable(UNREADABLE, getattr(error, "strerror", None) or str(error)) from None
    if not frames:
        raise Unusable(UNREADABLE, "it has no video frames")
    if (length := bucket_length(config, len(frames))) is None:
        raise Unusable(TOO_SHORT, f"{len(frames)} of {fewest_frames(config)} frames at data.fps={config.data.fps:g}")
    return np.stack(frames[:length])


def read_image(path: Path, rules: ReaderRules = CURRENT) -> Image.Image:
    with _opened(path) as image:
        upright = ImageOps.exif_transpose(image)
        return _as_seen(upright) if rules.composites_transparency else upright.convert("RGB")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise Unusable(UNREADABLE, getattr(error, "strerror", None) or "it is not an image that Pillow reads") from None


def _is_animated(path: Path) -> bool:
    """Returns whether an image is an animation. The further frames of a TIFF or a JPEG are pages or previews."""
    with _opened(path) as image:
        return image.format in ("PNG", "WEBP", "AVIF", "GIF") and getattr(image, "is_animated", False)


def _as_seen(image: Image.Image) -> Image.Image:
    """Returns the image in 8-bit RGB over white, as a viewer shows it.

    Pillow's own conversion clips 16-bit greys, and shows what is transparent.
    """
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def fit(image: Image.Image, height: int, width: int) -> Image.Image:
    """Scales the image to cover that size, and crops it at the centre."""
    return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)


def _resampled(config: RunConfig, shown: Shown) -> Iterator[Frames]:
    """Yields the frame that a player shows at each tick of `data.fps`, from the start."""
    ticks, size = 0, None
    for picture, end in shown:
        frame = None
        # A file's clock is rounded, often to the millisecond.
        while ticks < config.data.frames and ticks / config.data.fps < end - 1e-3:
            if frame is None:
                image = picture()
                size = size or bucket_size(config, image.width / image.height)
                frame = np.asarray(fit(image, *size))
            ticks += 1
            yield frame
        if ticks == config.data.frames:
            return


def _animation(path: Path) -> Shown:
    with _opened(path) as image:
        end = 0.0
        # An APNG may begin with a still for viewers that do not animate.
        for frame in itertools.islice(ImageSequence.Iterator(image), bool(image.info.get("default_image")), None):
            frame.load()  # only then is its duration known
            end += (frame.info.get("duration") or _USUAL_MILLISECONDS) / 1000
            yield partial(_as_seen, ImageOps.exif_transpose(frame)), end


def _video(path: Path, rules: ReaderRules) -> Shown:
    """Yields a video's frames by their timestamps, since a phone's frame rate varies within a clip."""
    with _container(path) as container:
        if not container.streams.video:
            return
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        frames, usual = container.decode(stream), 1 / (stream.average_rate or Fraction(25))
        if (previous := next(frames, None)) is None:
            return
        start, now = previous.time or 0.0, 0.0
        for frame in frames:
            now = now + usual if frame.time is None else frame.time - start
            yield partial(_upright, previous, stream, rules), now
            previous = frame
        duration = (previous.duration or 0) * (previous.time_base or 0) if rules.uses_last_frame_duration else 0
        yield partial(_upright, previous, stream, rules), now + (duration or usual)


def _upright(frame: av.VideoFrame, stream: av.VideoStream, rules: ReaderRules) -> Image.Image:
    image: Image.Image
    may_have_alpha = frame.format.has_palette or any(each.is_alpha for each in frame.format.components)
    pixel_ratio, transfer = stream.sample_aspect_ratio, stream.codec_context.color_trc
    if rules.tone_maps_hdr and transfer in _HDR_TRANSFERS:
        mapper = _tone_mapper(frame.width, frame.height, frame.format.name, transfer)
        mapper.vpush(frame)
        image = mapper.vpull().to_image()
    elif rules.composites_transparency and may_have_alpha:
        image = _as_seen(Image.fromarray(frame.to_ndarray(format="rgba")))
    else:
        image = frame.to_image()
    if pixel_ratio and pixel_ratio != 1:
        image = image.resize((max(1, round(image.width * pixel_ratio)), image.height))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


@lru_cache(maxsize=8)
def _tone_mapper(width: int, height: int, pixel_format: str, _transfer: int) -> av.filter.Graph:
    """Returns FFmpeg's conversion from HDR to what an ordinary screen shows. Its first frame takes some seconds."""
    graph = av.filter.Graph()
    source = graph.add("buffer", f"video_size={width}x{height}:pix_fmt={pixel_format}:time_base=1/1")
    to_sdr = graph.add("scale", "out_transfer=bt709:out_primaries=bt709:intent=perceptual")
    graph.link_nodes(source, to_sdr, graph.add("format", "rgb24"), graph.add("buffersink")).configure()
    return graph


def is_hdr(path: Path) -> bool:
    with contextlib.suppress(av.FFmpegError, OSError, ValueError, IndexError), _container(path) as container:
        return container.streams.video[0].codec_context.color_trc in _HDR_TRANSFERS
    return False


def _container(path: Path) -> av.container.InputContainer:
    return av.open(f"file:{path}", metadata_errors="ignore", options={"format_whitelist": _FORMATS})


def write_mp4(path: Path, frames: Frames, fps: float) -> None:
    """Writes H.264 in yuv420p, which every player and browser takes. The file appears once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # x264's AVX-512 rate control reads memory that it has not written, and so varies from one process to the next.
    options = {"crf": "16", "x264-params": "cpu-independent=1"}
    with (
        atomic_file(path) as draft,
        av.open(f"file:{draft}", "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=options)
        stream.height, stream.width, stream.pix_fmt = frames.shape[1], frames.shape[2], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
