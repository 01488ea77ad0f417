"""Files as cameras and phones write them, read as the frames that a player shows."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from primus.config.convert import updated
from primus.data.video.buckets import bucket_length, bucket_size
from primus.data.video.frames import Unusable, read_frames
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
    """Each frame's brightness tells its time."""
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
