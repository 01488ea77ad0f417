"""The token cache is built once, notices changes, and survives races and kills."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from primus.errors import Refusal, RunFailure
from tests.data.preparing import prepare_data

BIG = "word " * 700_000 + "end"


def progress_of(config):
    calls = []
    prepare_data(config, lambda *call: calls.append(call))
    return calls


def test_progress_runs_over_all_the_bytes_once_and_never_again(write, configure):
    config = configure([write("a.txt", BIG), write("b.jsonl", '{"text": "some more words"}\n\n')])
    done, totals = zip(*progress_of(config), strict=True)
    assert set(totals) == {len(BIG) + 29}
    assert list(done) == sorted(done) and len(set(done)) > 4
    assert (done[0], done[-1]) == (0, totals[0])
    assert progress_of(config) == []


def test_the_cache_has_the_documented_format(write, configure, tmp_path):
    config = configure(write("a.txt", "ab"), seq_len=2, cache_dir=str(tmp_path / "mine"))
    folder = Path(prepare_data(config, lambda *_: None).cache_dirs[0])
    index = json.loads((folder / "index.json").read_text())
    assert folder.parent == tmp_path / "mine"
    assert (folder / "tokens.bin").read_bytes() == b"a\0b\0\0\1"
    assert (index["format_version"], index["dtype"], index["tokens"]) == (1, "<u2", 3)


def test_ids_past_16_bits_are_kept_whole(write, tokens_of, word_tokenizer):
    assert tokens_of(write("a.txt", "w65999 w1"), tokenizer=word_tokenizer(66_000)) == [65_999, 1, 66_001]


def test_a_file_replaced_with_its_size_and_date_kept_is_noticed(write, tokens_of):
    file = write("a.txt", "old")
    before = file.stat()
    assert tokens_of(file) == [*b"old", 256]
    file.write_text("new")
    while file.stat().st_mtime_ns != before.st_mtime_ns or file.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens_of(file) == [*b"new", 256]


def test_a_tokenizer_changed_in_place_is_noticed(write, tokens_of, word_tokenizer):
    file = write("a.txt", "w1 w7")
    assert tokens_of(file, tokenizer=word_tokenizer(10)) == [1, 7, 11]
    assert tokens_of(file, tokenizer=word_tokenizer(5)) == [1, 0, 6]


@pytest.mark.parametrize("damaged", ["tokens.bin", "index.json"])
def test_a_damaged_cache_is_built_again(damaged, write, tokens_of, token_cache):
    file = write("a.txt", "hello")
    tokens_of(file)
    os.truncate(next(token_cache.glob(f"*/{damaged}")), 4)
    assert tokens_of(file) == [*b"hello", 256]


@pytest.mark.parametrize("zeroed", ["tokens.bin", "blocks.crc32"])
def test_a_zeroed_cache_is_made_right_before_it_is_used(zeroed, write, tokens_of, token_cache):
    file = write("a.txt", "hello")
    tokens_of(file)
    (path,) = token_cache.glob(f"*/{zeroed}")
    path.write_bytes(bytes(path.stat().st_size))
    assert tokens_of(file) == [*b"hello", 256]


def test_one_wrong_byte_stops_the_sample_that_holds_it_and_the_next_start_mends_it(write, job, token_cache):
    file, settings = write("a.txt", BIG), {"seq_len": 4096, "local": 1, "shuffle": False}
    expected = job(file, **settings).samples(12)
    with next(token_cache.glob("*/tokens.bin")).open("r+b") as tokens:
        tokens.seek(10 * 8192 + 5)
        tokens.write(b"\1")
    running = job(file, **settings)
    assert running.samples(9) == expected[:9]
    with pytest.raises(RunFailure, match="is damaged near byte 81,920"):
        running.samples(1)
    assert job(file, **settings).samples(12) == expected


def test_a_run_of_version_1_opens_its_cache_and_adds_the_checksums_that_it_lacks(write, configure, token_cache):
    config = configure(write("a.txt", "some words here"), reader_version=1)
    assert progress_of(config)
    next(token_cache.glob("*/blocks.crc32")).unlink()
    assert progress_of(config) == []
    assert len(list(token_cache.glob("*/blocks.crc32"))) == 1


@pytest.mark.parametrize(("version", "is_marked", "is_read"), [(2, True, True), (2, False, False), (3, True, False)])
def test_only_a_run_of_version_2_reads_a_cache_of_version_1_and_only_one_that_its_release_adopted(
    version, is_marked, is_read, write, configure, token_cache
):
    file = write("a.txt", "some words here")
    progress_of(configure(file, reader_version=1))
    if is_marked:
        next(token_cache.glob("*/tokens.bin")).with_name("also-reader-version-2").touch()
    assert (progress_of(configure(file, reader_version=version)) == []) == is_read


def test_a_run_whose_adopted_cache_is_damaged_resumes_on_the_same_samples(write, job, token_cache):
    file = write("a.txt", "some words here, and then some more of them")
    job(file, reader_version=1)
    tokens = next(token_cache.glob("*/tokens.bin"))
    tokens.with_name("also-reader-version-2").touch()
    first = job(file, reader_version=2)
    position, expected = first.position(), first.steps(3)
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert job(file, reader_version=2).seek(position).steps(3) == expected


def test_of_two_jobs_at_once_one_builds_and_the_other_waits(write, configure):
    config, together = configure(write("a.txt", BIG)), threading.Barrier(2)

    def start(_):
        together.wait()
        return bool(progress_of(config))

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(start, range(2))) == [False, True]


def test_a_kill_half_way_leaves_nothing_that_a_later_job_trusts(write, tokens_of, token_cache):
    file = write("a.txt", BIG)
    script = """
import os, signal, sys
from primus.config.schema import Data, RunConfig
from primus.plugins import source_of
def die_half_way(done, total):
    if done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)
config = RunConfig(data=Data(kind="text", path=sys.argv[1]))
source_of(config).prepare(config, die_half_way)
"""
    default_cache = os.environ | {"XDG_CACHE_HOME": str(token_cache.parents[1])}
    killed = subprocess.run([sys.executable, "-c", script, file], env=default_cache)
    assert killed.returncode == -signal.SIGKILL
    assert next(token_cache.glob("*/tokens.bin")).stat().st_size > 0
    assert tokens_of(file) == [*BIG.encode(), 256]
    assert len(list(token_cache.glob("*/tokens.bin"))) == 1


def test_a_file_that_changes_while_it_is_read_is_refused(write, configure, token_cache):
    file = write("a.txt", "still being written")
    with pytest.raises(Refusal, match="changed while it was being tokenised"):
        prepare_data(configure(file), lambda *_: file.write_text("still being written, and more"))
    assert not list(token_cache.glob("*/tokens.bin"))


def test_a_cache_folder_that_cannot_be_made_is_refused(write, configure):
    file = write("a.txt", "some words here")
    with pytest.raises(Refusal, match=r"Cannot write the token cache.* data.cache_dir"):
        progress_of(configure(file, cache_dir=str(file / "cache")))
