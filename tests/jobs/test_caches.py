"""The `cache` verb removes what no run uses, and nothing else."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from filelock import FileLock

from primus.config.convert import updated
from primus.data.cache.store import mark_used
from primus.data.text.parts import PartWriter
from primus.runs.folder import RunFolder
from primus.runs.result import Result, write_result
from tests.data.preparing import prepare_data
from tests.support.command import primus, snapshot, succeed, write_prose
from tests.support.configs import TOY, resolved


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home" / "primus"


def stored_run(path, line):
    """Writes a completed run that is not registered with the cache, as an earlier release left its runs."""
    path.mkdir(parents=True)
    (folder := RunFolder(path)).write_config(updated(resolved(f"hw=cpu {line}"), {"run.dir": str(path)}))
    write_result(folder, Result(status="completed"))
    return folder


def sources(line="cache"):
    return sorted(os.path.basename(each["of"].split(",")[0]) for each in succeed(f"{line} --json").json)  # noqa: PTH119


def preprocess(name, more=""):
    succeed(f"hw=cpu task=preprocess data=text data.path={name} {more}")


@pytest.mark.slow
def test_what_a_run_anywhere_uses_is_kept_until_the_run_is_gone(cache, tmp_path):
    for name in ("used", "unused"):
        write_prose(tmp_path / f"{name}.txt", 20_000)
    preprocess("unused.txt")
    preprocess("'us*.txt'")  # the run finds this cache, under another form of its path
    succeed(f"hw=cpu {TOY} data=text data.path=used.txt run.dir=far/away")
    before, listed = snapshot(cache), succeed("cache --json").json
    assert snapshot(cache) == before
    (used,) = (each for each in listed if each["runs"])
    assert (used["runs"], used["unused_bytes"]) == ([str(tmp_path / "far/away")], 0)
    assert used["bytes"] == sum(len(content) for content in snapshot(used["path"]).values()) > 40_000
    kept = snapshot(used["path"])
    assert "Removed 0 B" in succeed("cache --prune").text
    assert (sources(), snapshot(used["path"])) == (["unused.txt", "us*.txt"], kept)
    shutil.rmtree(tmp_path / "far")
    succeed("cache --prune")
    assert sources() == ["unused.txt"]  # it is kept for a run that has yet to start
    (tmp_path / "unused.txt").unlink()
    succeed("cache --prune")
    assert sources() == []


@pytest.mark.parametrize("was_used_before", [False, True])
def test_a_tokenisation_in_progress_loses_none_of_its_parts(was_used_before, cache, tmp_path, monkeypatch):
    (tmp_path / "books").mkdir()
    for name in "ab":
        write_prose(tmp_path / f"books/{name}.txt", 20_000)
    if was_used_before:  # by a run that is gone
        mark_used(Path(succeed("task=preprocess data=text data.path=books format=json").json["cache_dirs"][0]))
    write_prose(tmp_path / "books/c.txt", 20_000)
    build, left = PartWriter.build, []

    def build_and_prune(*arguments):
        index = build(*arguments)
        succeed("cache --prune")
        left.append(len(list(cache.glob("tokens/parts/*/index.json"))))
        return index

    monkeypatch.setattr(PartWriter, "build", build_and_prune)
    prepare_data(resolved(f"hw=cpu data=text data.path={tmp_path}/books"), lambda *_: None)
    assert left[:3] == ([3, 3, 3] if was_used_before else [1, 2, 3])
    mark_used(*(each.parent for each in cache.glob("tokens/*/index.json")))
    succeed("cache --prune")
    assert sources() == []


def test_parts_stay_with_their_source_and_an_outdated_cache_goes(cache, tmp_path, monkeypatch):
    monkeypatch.setattr("primus.data.text.cache.JOINED_BYTES", 0)
    (tmp_path / "books").mkdir()
    for name in ("books/a", "books/b", "books/c", "edited"):
        write_prose(tmp_path / f"{name}.txt", 20_000)
    for name in ("books", "'books/[ab].txt'", "edited.txt"):
        preprocess(name, "data.workers=1")
    stored_run(tmp_path / "elsewhere/sweep/0", "data=text data.path=books/[ab].txt")
    stored_run(tmp_path / "outputs/run", "data=text data.path=edited.txt")
    write_prose(tmp_path / "edited.txt", 30_000)
    succeed("cache elsewhere --prune --prepared")
    assert sources("cache elsewhere") == ["[ab].txt", "books", "books"]  # its index, and the two parts that it lists


def test_only_primuss_own_idle_files_are_removed_from_a_cache_dir(cache, tmp_path):
    write_prose(tmp_path / "book.txt", 20_000)
    preprocess("book.txt", "data.cache_dir=shared")
    (entry,) = (each for each in (tmp_path / "shared").iterdir() if each.is_dir())
    for name in ("notes/todo.txt", f"{'a' * 32}/index.json", f"{'b' * 32}.partial-{'c' * 32}/tokens.bin"):
        (tmp_path / "shared" / name).parent.mkdir()
        (tmp_path / "shared" / name).write_text('{"version": 2, "shards": []}')
    with FileLock(entry.with_suffix(".lock")):
        succeed("cache --cache-dir shared --prune --prepared")
    assert {each.name for each in (tmp_path / "shared").iterdir() if each.is_dir()} == {"notes", "a" * 32, entry.name}
    assert primus("cache typo --cache-dir shared --prune").status == 2 and entry.exists()


def test_latents_go_file_by_file_kernels_by_age_and_measurements_never(cache, tmp_path):
    names = [f"latents/{'f' * 32}/{letter * 2}/{letter * 32}.npy" for letter in "abc"]
    names += ["kernels/new.bin", "kernels/old.bin", "measurements/1/old.json"]
    for name in names:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("x")
        os.utime(cache / name, (time.time() - 86400 * (29 if "new" in name else 31),) * 2)
    listing = {"clips": [{"latents": str(cache / names[0])}], "no_caption": str(cache / names[1])}
    folder = stored_run(tmp_path / "outputs/video", "model=wan2.1_tiny")
    (folder.path / "clips.json").write_text(json.dumps(listing))
    write_result(folder, Result(status="running"))
    with folder.lock():  # it may be about to list more
        succeed("cache --prune")
        assert (cache / names[2]).exists()
    stopped = stored_run(tmp_path / "outputs/encoding", "model=wan2.1_tiny")
    stopped.write_config(updated(stopped.read_config(), {"task": "preprocess", "data.kind": "video"}))
    write_result(stopped, Result(status="stopped"))
    succeed("cache --prune")
    assert (cache / names[2]).exists()
    shutil.rmtree(stopped.path)
    succeed("cache --prune")
    assert [name for name in names if not (cache / name).exists()] == [names[2], "kernels/old.bin"]
