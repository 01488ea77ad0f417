"""Files as cameras and phones write them, read as the frames that a player shows."""

import os
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from primus.config.convert import updated
from primus.data.video.cache import cached_shape, load, store
from primus.data.video.frames import Unusable, read_frames
from primus.data.video.shapes import bucket_length, bucket_size
from primus.errors import RunFailure
from tests.support.configs import request

CONFIG = request("model=wan2.1_tiny data.frames=9 data.fps=8 data.height=32 data.width=64").config
REAL = request("model=wan2.1_t2v_1.3b").config


def write_video(path, frames, times, rotation=0):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=30, options={"qp": "0"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.time_base = stream.codec_context.time_base = Fraction(1, 6000)
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = round(time * 6000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def clock(path, times):
    """Writes a video in which each frame's brightness tells its time."""
    return write_video(path, [np.full((32, 64, 3), round(200 * time), np.uint8) for time in times], times)


@pytest.mark.parametrize(
    "times",
    [np.arange(29) / 24, np.arange(72) / 60, np.arange(6) / 4, np.cumsum([0, *[1 / 60] * 30, *[1 / 15] * 10])],
    ids=["24", "60", "slower than wanted", "variable"],
)
def test_any_frame_rate_gives_the_frame_that_is_showing_at_each_tick(tmp_path, times):
    shown = read_frames(CONFIG, clock(tmp_path / "clock.mp4", times)).mean((1, 2, 3)) / 200
    assert shown == pytest.approx([max(times[times <= tick / 8 + 1e-6]) for tick in range(9)], abs=0.012)


def test_a_phones_rotation_turns_the_clip_upright_and_into_a_portrait_bucket(tmp_path):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:, :32] = 255  # a phone held upright stores the sky on the left, and asks for a clockwise turn
    frames = read_frames(CONFIG, write_video(tmp_path / "phone.MOV", [stored] * 9, np.arange(9) / 8, rotation=-90))
    assert frames.shape == (9, 64, 32, 3)
    assert frames[:, :28].min() > 240 > 15 > frames[:, 36:].max()


def test_a_photo_is_one_upright_frame(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (200, 100)).save(tmp_path / "photo.JPG", exif=exif)
    assert read_frames(CONFIG, tmp_path / "photo.JPG").shape == (1, 64, 32, 3)


def test_what_cannot_be_used_says_why(tmp_path):
    (tmp_path / "cut.mp4").write_bytes(clock(tmp_path / "short.mp4", np.arange(10) / 30).read_bytes()[:300])
    (tmp_path / "empty.png").touch()
    found = {}
    for name in ("absent.mp4", "cut.mp4", "empty.png", "short.mp4"):
        with pytest.raises(Unusable) as raised:
            read_frames(CONFIG, tmp_path / name)
        found[name] = raised.value.kind
    assert list(found.values()) == ["missing", "unreadable", "unreadable", "too short"]
    assert raised.value.detail == "3 of 5 frames at data.fps=8"


def test_a_bucket_keeps_the_aspect_ratio_within_the_configured_pixels():
    sizes = [bucket_size(REAL, ratio) for ratio in (16 / 9, 9 / 16, 1, 4 / 3, 2.4)]
    assert sizes == [(480, 832), (832, 480), (624, 640), (544, 720), (480, 832)]
    assert bucket_size(updated(REAL, {"data.buckets": False}), 9 / 16) == (480, 832)


def test_a_short_clip_goes_to_the_longest_bucket_that_it_fills():
    assert [bucket_length(REAL, frames) for frames in (200, 80, 41, 20, 5, 4)] == [81, 61, 41, 9, 5, None]
    assert bucket_length(updated(REAL, {"data.buckets": False}), 80) is None


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.gif", "a.avif"])
def test_an_animation_is_a_clip_and_holds_its_last_frame_for_as_long_as_it_says(name, tmp_path):
    first, *others = (Image.new("RGB", (64, 32), (grey,) * 3) for grey in (0, 100, 200))
    first.save(tmp_path / name, save_all=True, append_images=others, duration=[250, 250, 2000], lossless=True)
    assert read_frames(CONFIG, tmp_path / name).mean((1, 2, 3)) == pytest.approx([0, 0, 100, 100, *[200] * 5], abs=3)


@pytest.mark.parametrize(
    ("name", "image", "seen", "in_version_1"),
    [
        ("cutout.png", Image.new("RGBA", (64, 32), (0, 255, 0, 0)), [255] * 3, [0, 255, 0]),
        ("veil.webp", Image.new("RGBA", (64, 32), (0, 0, 0, 102)), [153] * 3, [0] * 3),
        ("deep.png", Image.fromarray(np.full((32, 64), 16384, np.uint16)), [64] * 3, [255] * 3),
        ("float.tif", Image.fromarray(np.full((32, 64), 0.4, np.float32)), [102] * 3, [0] * 3),
    ],
)
def test_a_picture_is_read_as_a_viewer_shows_it_unless_its_run_began_otherwise(
    name, image, seen, in_version_1, tmp_path
):
    image.save(tmp_path / name)
    assert read_frames(CONFIG, tmp_path / name)[0, 0, 0].tolist() == seen
    assert read_frames(updated(CONFIG, {"data.reader_version": 1}), tmp_path / name)[0, 0, 0].tolist() == in_version_1


def test_a_videos_transparency_is_white_too(tmp_path):
    with av.open(str(tmp_path / "a.mov"), "w") as file:
        stream = file.add_stream("png", rate=8)
        stream.height, stream.width, stream.pix_fmt = 32, 64, "rgba"
        for _ in range(9):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 64, 4), np.uint8), format="rgba")))
        file.mux(stream.encode())
    assert read_frames(CONFIG, tmp_path / "a.mov").min() == 255


@pytest.mark.slow
def test_hdr_is_tone_mapped_unless_its_run_began_otherwise(tmp_path):
    """By ITU-R BT.2087, the red of an ordinary screen is (0.627, 0.069, 0.016) in the wider primaries."""
    light = (203 / 10_000 * np.array([0.6274, 0.0691, 0.0164])) ** 0.1593017578125  # as PQ, at reference white
    red = np.full((32, 64, 3), 65535 * ((0.8359375 + 18.8515625 * light) / (1 + 18.6875 * light)) ** 78.84375)
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        stream = file.add_stream("ffv1", rate=8)
        stream.height, stream.width, stream.pix_fmt = 32, 64, "gbrp10le"
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 16, 9
        for _ in range(9):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(red.astype(np.uint16), format="rgb48le")))
        file.mux(stream.encode())
    mapped, washed_out = (
        read_frames(updated(CONFIG, {"data.reader_version": version}), tmp_path / "a.mkv")[0, 0, 0].astype(int)
        for version in (3, 2)
    )
    assert mapped[0] > 3 * max(mapped[1:]), mapped
    assert washed_out[0] < 2 * washed_out[1]


def test_a_damaged_entry_of_the_latents_cache_is_noticed_and_dropped(tmp_path):
    store(tmp_path / "a.npy", np.ones((4, 50), np.float32))
    assert load(tmp_path / "a.npy").sum() == 200
    content = (tmp_path / "a.npy").read_bytes()
    (tmp_path / "a.npy").write_bytes(content[:-50] + bytes(20) + content[-30:])
    with pytest.raises(RunFailure, match="was damaged"):
        load(tmp_path / "a.npy")
    assert cached_shape(tmp_path / "a.npy") is None


@pytest.mark.slow
def test_the_same_frames_give_the_same_file_whatever_the_encoders_memory_held_before(tmp_path):
    """glibc fills each new block of memory with the byte that MALLOC_PERTURB_ gives."""
    code = (
        "import pathlib, sys, numpy as np\n"
        "from primus.data.video.frames import write_mp4\n"
        "frames = np.full((5, 32, 32, 3), (25, 215, 215), np.uint8)\n"
        "for index, frame in enumerate(frames): frame[:, : 12 + 4 * index] = (230, 40, 40)\n"
        "write_mp4(pathlib.Path(sys.argv[1]), frames, 8)\n"
    )
    for byte in ("77", "255"):
        subprocess.run(
            [sys.executable, "-c", code, tmp_path / byte], env=os.environ | {"MALLOC_PERTURB_": byte}, check=True
        )
    assert (tmp_path / "77").read_bytes() == (tmp_path / "255").read_bytes()
