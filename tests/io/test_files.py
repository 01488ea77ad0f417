"""Writing files and folders atomically, and reading files that are being written."""

import json

import pytest

from primus.io.files import Tail, atomic_file, atomic_folder, cut_after, records_from_end


def test_a_write_that_fails_leaves_what_was_there_and_no_draft(tmp_path):
    def fail_after_writing(file):
        file.write_text("half")
        raise OSError("full")

    (tmp_path / "file").write_text("whole")
    with pytest.raises(OSError, match="full"), atomic_file(tmp_path / "file") as draft:
        fail_after_writing(draft)
    with pytest.raises(OSError, match="full"), atomic_folder(tmp_path / "folder") as draft:
        fail_after_writing(draft / "file")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "whole"}


def test_a_folder_appears_only_when_it_is_whole_and_without_what_a_killed_writer_left(tmp_path):
    (tmp_path / ".draft/stale").mkdir(parents=True)
    with atomic_folder(tmp_path / "folder", draft=tmp_path / ".draft") as draft:
        (draft / "file").touch()
        assert not (tmp_path / "folder").exists()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "folder", tmp_path / "folder/file"]


def test_a_tail_waits_for_whole_lines_and_starts_over_when_the_file_is_rewritten(tmp_path):
    path = tmp_path / "lines"
    tail = Tail(path)
    assert tail.read() == []
    path.write_text('{"a": 1}\n{"a"')
    assert tail.read() == [{"a": 1}]
    path.write_text('{"a": 1}\n{"a": 2}\n')
    assert tail.read() == [{"a": 2}]
    path.write_text('{"a": 1}\n{"b": 3}\n{"b": 4}\n')
    assert tail.read() == [{"a": 1}, {"b": 3}, {"b": 4}]


def test_lines_are_read_from_the_end_and_cut_back_across_blocks(tmp_path):
    path, written = tmp_path / "lines", [{"step": step, "pad": "x" * (step**3 % 40_000)} for step in range(1, 60)]
    path.write_text("".join(json.dumps(line) + "\n" for line in written) + '\0\0\n{"step": 60')
    assert list(records_from_end(path)) == written[::-1]
    cut_after(path, lambda line: line["step"] <= 33)
    assert [json.loads(line) for line in path.read_text().splitlines()] == written[:33]
