"""Text is tokenised by file: to the same tokens, on any number of cores, and only where it must be."""

import hashlib
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from primus.data.base import open_loader
from primus.data.readers import lookups
from primus.errors import Refusal, RunFailure
from primus.runs.folder import RunFolder
from primus.worker.startup.shared_data import prepare_together
from tests.data.preparing import prepare_data
from tests.support.tokenizers import write_tokenizer

TEXTS = [f"story {number} " * (40 + number) + "end" for number in range(6)]
TOKENS = [token for text in TEXTS for token in (*text.encode(), 256)]


@pytest.fixture
def books(write):
    files = [write(f"books/{number}.txt", text) for number, text in enumerate(TEXTS)]
    return files[0].parent


@pytest.fixture(params=["joined", "in parts"])
def either_form(request, monkeypatch):
    if request.param == "in parts":
        monkeypatch.setattr("primus.data.text.cache.JOINED_BYTES", 0)


def bytes_tokenised(config):
    totals = [0]
    prepare_data(config, lambda done, total: totals.append(total))
    return totals[-1]


@pytest.mark.usefixtures("either_form")
def test_a_changed_or_added_file_is_all_that_is_tokenised_again(books, configure, tokens_of, write):
    assert tokens_of(books) == TOKENS
    write("books/5.txt", "anew")
    write("books/6.txt", "more")
    assert bytes_tokenised(configure(books)) == 8
    assert tokens_of(books) == [*TOKENS[: -len(TEXTS[5]) - 1], *b"anew", 256, *b"more", 256]


@pytest.mark.usefixtures("either_form")
def test_files_give_the_tokens_of_the_same_documents_in_one_file(write, tokens_of, tmp_path):
    # An end token that opens a document also ends the document before it, even one in another file.
    write_tokenizer(tmp_path / "tokenizer")
    documents = ["one", "<end>two", "", "<end>three<end>", "<end>four", "<begin>five", "six"]
    for number, text in enumerate(documents):
        write(f"apart/{number}.jsonl", json.dumps({"text": text}))
    together = write("together.jsonl", "\n".join(json.dumps({"text": text}) for text in documents))
    settings = {"tokenizer": str(tmp_path / "tokenizer")}
    assert tokens_of(tmp_path / "apart", **settings) == tokens_of(together, **settings)


def test_worker_processes_give_the_same_tokens_and_their_refusals(books, tokens_of, write):
    assert tokens_of(books, workers=2) == TOKENS
    write("books/broken.jsonl", '{"text": "fine"}\n{"text": 7}\n')
    with pytest.raises(Refusal, match=r"broken.jsonl, line 2: the text is not a string"):
        tokens_of(books, workers=1)


def test_a_signal_to_the_workers_is_left_to_their_parent(books, configure):
    def signal_them(done, total):
        for worker in (each for each in psutil.Process().children() if "tokenise" in each.cmdline()):
            signalled.append(worker.terminate())

    signalled = []
    assert prepare_data(configure(books, workers=2), signal_them).tokens == len(TOKENS)
    assert signalled


def test_a_stop_keeps_the_finished_files(books, configure):
    def stop_half_way(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare_data(configure(books), stop_half_way)
    assert bytes_tokenised(configure(books)) == sum(map(len, TEXTS[3:]))


def test_many_small_files_share_parts_and_one_change_redoes_one(write, configure, tokens_of, token_cache, monkeypatch):
    monkeypatch.setattr("primus.data.text.parts.FILES_TOGETHER", 8)
    folder = [write(f"many/{number:03}.txt", "abc") for number in range(200)][-1].parent
    assert tokens_of(folder) == [*b"abc", 256] * 200
    assert 2 < len(list(token_cache.glob("parts/*/tokens.bin"))) < 60
    write("many/100.txt", "xyz")
    assert 0 < bytes_tokenised(configure(folder)) < 300


def test_a_whole_cache_of_several_files_from_the_first_release_still_serves_its_run(
    books, configure, tokens_of, token_cache
):
    stamps = [[str(at), (s := at.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns] for at in sorted(books.iterdir())]
    folder = token_cache / hashlib.sha256(json.dumps([1, "bytes", None, *stamps]).encode()).hexdigest()[:32]
    folder.mkdir(parents=True)
    (folder / "tokens.bin").write_bytes(content := np.array(TOKENS, "<u2").tobytes())
    index = {"format_version": 1, "source": str(books), "tokenizer": "bytes", "dtype": "<u2", "notes": []}
    index |= {"tokens": len(TOKENS), "documents": 6, "sha256": hashlib.sha256(content).hexdigest()}
    (folder / "index.json").write_text(json.dumps(index))
    assert bytes_tokenised(configure(books, reader_version=1)) == 0
    assert tokens_of(books, reader_version=1) == TOKENS
    assert not (token_cache / "parts").exists()


def test_a_run_that_began_on_a_whole_cache_resumes_on_one_in_parts(books, job, token_cache, monkeypatch, write):
    first = job(books)
    first.steps(3)
    position = {key: first.position()[key] for key in ("identity", "next_sample")}
    expected = first.samples(4)
    shutil.rmtree(token_cache)
    monkeypatch.setattr("primus.data.text.cache.JOINED_BYTES", 0)
    assert job(books).seek(position).samples(4) == expected
    assert not list(token_cache.glob("*/tokens.bin"))
    write("books/2.txt", TEXTS[2].upper())
    with pytest.raises(Refusal, match="The tokens are not those"):
        job(books).seek(position)


def test_a_text_in_parts_is_known_after_a_move_and_by_a_position_from_its_whole_cache(
    write, configure, job, token_cache, monkeypatch
):
    monkeypatch.setattr("primus.data.text.parts.FILES_TOGETHER", 4)
    folder = [write(f"many/{number}.txt", f"story {number}") for number in range(40)][-1].parent
    (whole := job(folder)).steps(3)
    shutil.rmtree(token_cache)
    monkeypatch.setattr("primus.data.text.cache.JOINED_BYTES", 0)
    in_parts, branch = job(folder).seek(whole.position()), job(folder)
    branch.loaders[0].carry_over(whole.position(), configure(folder))
    assert in_parts.position()["sources"] == whole.position()["sources"]
    assert in_parts.samples(2) == branch.samples(2) == whole.samples(2)
    assert job(folder.rename(folder.with_name("moved"))).seek(in_parts.position()).samples(2) == whole.samples(2)


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda part: (part / "tokens.bin").write_bytes(b"\1" * 646 + b"\0\1")])
def test_a_lost_or_damaged_part_fails_its_sample_and_is_then_made_again(harm, books, job, token_cache, monkeypatch):
    monkeypatch.setattr("primus.data.text.cache.JOINED_BYTES", 0)
    expected, running = job(books, shuffle=False).samples(5), job(books, shuffle=False)
    harm(min(token_cache.glob("parts/*/tokens.bin"), key=lambda each: each.stat().st_size).parent)
    with pytest.raises(RunFailure, match=r"the token cache .* Resume"):
        running.samples(1)
    assert job(books, shuffle=False).samples(5) == expected


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("kind", ["text", "chat"])
def test_a_rank_other_than_the_first_looks_at_no_data_file(kind, write, configure, tmp_path, monkeypatch):
    record = {"text": "some words " * 9} if kind == "text" else {"prompt": "Who?", "completion": "Me."}
    files = [write(f"many/{number}.jsonl", json.dumps(record)) for number in range(30)]
    config = configure(files[0].parent, kind=kind, dp=2, seq_len=64, chat_template="plain")
    config, folder = replace(config, gpus_per_node=2), RunFolder(tmp_path / "run")
    monkeypatch.setenv("PRIMUS_ATTEMPT", "1")
    monkeypatch.setattr(lookups, "_known", {})
    first = prepare_together(replace(config, gpus_per_node=1), folder, 0)
    lookups._known.clear()
    assert prepare_together(config, folder, 0) == first
    lookups._known.clear()

    asked, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: asked.append(path) or stat(path, **options))
    assert prepare_together(config, folder, 1) == first
    assert len(open_loader(config, 1).next_step()) == 1
    assert asked and not {Path(each) for each in asked} & {*files, files[0].parent}
    assert len({each for each in asked if "parts" in Path(each).parts}) < 10
