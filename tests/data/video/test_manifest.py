"""Every layout that people bring lists the same clips."""

import contextlib
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from primus.config.schema.data import Data
from primus.data.video.clips import folders_of, training_clips, unused_files
from primus.data.video.manifests import Clip, read_clips
from primus.errors import Refusal

LAYOUTS = {
    "m.jsonl": '{"video": "v/a.mp4", "prompt": "a cat, asleep"}\n\n{"video_path": "v/é b.mp4", "Caption": "café"}\n',
    "m.json": '[{"file_name": "v/a.mp4", "text": "a cat, asleep"}, {"file_name": "./v/é b.mp4", "text": "café"}]',
    "lists.json": '[{"path": "v/a.mp4", "caption": ["a cat, asleep"]}, {"path": "v/é b.mp4", "caption": ["café"]}]',
    "m.csv": 'video,prompt\nv/a.mp4,"a cat, asleep"\nv/é b.mp4,café\n',
    "excel.csv": "\ufeffsep=;\r\nCaption;File_Name;\r\na cat, asleep;v\\a.mp4;\r\n;;\r\ncafé ; v\\é b.mp4;\r\n",
    "m.tsv": unicodedata.normalize("NFD", "My clips\nvideo\ttext\nv/a.mp4\ta cat, asleep\nv/é b.mp4\t") + "café",
    "videos.txt": "v/a.mp4\r\nv/é b.mp4\r\n\r\n",
}


@pytest.fixture
def expected(tmp_path):
    (tmp_path / "v").mkdir()
    clips = [Clip(tmp_path / "v" / "a.mp4", "a cat, asleep"), Clip(tmp_path / "v" / "é b.mp4", "café")]
    for clip in clips:
        clip.path.touch()
        clip.path.with_suffix(".txt").write_text(clip.caption + "\r\n", encoding="utf-8-sig")
    (tmp_path / "prompt.txt").write_text("a cat, asleep\ncafé", encoding="utf-16")
    return clips


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_manifest_lists_its_clips_relative_to_itself(tmp_path, expected, name, encoding):
    (tmp_path / name).write_bytes(LAYOUTS[name].encode(encoding))
    assert read_clips("data.path", tmp_path / name, None) == expected


def test_a_folder_is_searched_for_clips_with_captions_beside_them(tmp_path, expected):
    (tmp_path / "v" / "._a.mp4").touch()
    (tmp_path / "v" / "up").symlink_to(tmp_path)
    (tmp_path / "Z.MOV").touch()
    assert read_clips("data.path", tmp_path, None) == [*expected, Clip(tmp_path / "Z.MOV", "")]
    assert read_clips("data.path", tmp_path / "v" / "*.mp4", None) == expected


def test_every_file_of_a_folder_is_a_clip_a_caption_or_listed_as_unused(tmp_path, expected):
    for name in ("b.avif", "c.jfif", "d.ts", "e.psd", "orphan.txt"):
        (tmp_path / "v" / name).touch()
    clips = training_clips(data := Data(path=str(tmp_path / "v")))
    assert [clip.path.name for clip in clips] == ["a.mp4", "b.avif", "c.jfif", "d.ts", "é b.mp4"]
    assert [file.name for file in unused_files(data, clips)] == ["e.psd", "orphan.txt"]
    assert training_clips(Data(path=data.path, reader_version=1)) == expected


def test_the_folders_to_mount_include_those_that_a_manifest_points_into(tmp_path, expected):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists" / "m.csv").write_text(f"video,prompt\n{expected[0].path},a cat\n")
    assert folders_of(Data(path=str(tmp_path / "lists" / "m.csv"))) == [tmp_path / "lists", tmp_path / "v"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", "video,label\nv/a.mp4,cat\n", "line 1: no column is called prompt, caption or text.*'label'"),
        ("m.csv", "video,prompt\nv/a.mp4,a cat, asleep\n", "line 2: this row has 3 cells"),
        ("m.csv", "video,prompt\n,a cat\n", "line 2: this caption names no file"),
        ("m.csv", "video,prompt\na.mp4,a cat\n", "No clip .* exists"),
        ("m.jsonl", '{"video": "v/a.mp4", "prompt": "x"}\n{"video": "v/a.mp4"', "line 2: this is not valid JSON"),
        ("videos.txt", "v/a.mp4\n", "lists 1 clips and prompt.txt 2 captions"),
        ("m.csv", "clip,kind,words\nv/a.mp4,video,text\n", "line 1: no column is called video.*'clip', 'kind'"),
        ("m.json", '[{"video": "v/a.mp4", "prompt": ["a", "b"]}]', "line 1: this clip has 2 captions"),
        ("m.json", "[]", "lists no clips"),
    ],
)
def test_a_broken_manifest_is_refused_with_its_place(tmp_path, expected, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(Refusal, match=message):
        read_clips("data.path", tmp_path / name, None)


PIECES = [*'{}[]",;:\t\r\n\\\0', "video", "prompt", "a.mp4", "null", "1", "\\u0000", "\\ud800", "é" * 200, "\x1f\x8b"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(sorted(LAYOUTS)), st.lists(st.tuples(st.integers(0, 150), st.sampled_from(PIECES)), max_size=4))
def test_a_damaged_manifest_gives_clips_or_a_refusal(tmp_path_factory, name, insertions):
    folder, text = tmp_path_factory.getbasetemp() / "damaged", LAYOUTS[name]
    (folder / "v").mkdir(parents=True, exist_ok=True)
    (folder / "v" / "a.mp4").touch()
    (folder / "prompt.txt").write_text("one\ntwo")
    for place, piece in insertions:
        text = text[:place] + piece + text[place:]
    (folder / name).write_text(text)
    with contextlib.suppress(Refusal):
        assert read_clips("data.path", folder / name, None)
