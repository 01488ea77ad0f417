"""A run records the commits of its tokenizer and its dataset on the Hub, and keeps to them when the branch moves."""

import json

import pytest

from primus import api
from primus.config.convert import updated
from primus.data.base import open_loader
from primus.data.hub.revision import revision_of
from primus.data.tokenizer import load_tokenizer, tokenizer_copy
from primus.data.tokenizer.resolve import resolve_tokenizer
from primus.errors import Refusal
from primus.plugins import source_of
from primus.runs.checkpoints import TOKENIZER, checkpoint_dir
from primus.runs.folder import RunFolder
from tests.support import tokenizer_forms
from tests.support.hub import COMMIT, serving
from tests.support.tokenizers import write_tokenizer

NEWER = "d" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "hub/acme").mkdir(parents=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    with serving(tmp_path / "hub") as hub:
        hub.take_requests(monkeypatch, tmp_path / "hf")
        own = {"HF_ENDPOINT": hub.url, "HF_DATASETS_CACHE": tmp_path / "datasets", "HF_UPDATE_DOWNLOAD_COUNTS": False}
        for name, value in own.items():
            monkeypatch.setattr(f"datasets.config.{name}", value)
        yield hub


def checked(line):
    return api.check(api.compose(f"hw=cpu train.seq_len=4 {line}".split())).config


def ids(config):
    return load_tokenizer(config.data).encode(["tide"])[0].tolist()


def test_a_run_keeps_its_tokenizer_and_a_new_one_takes_the_newest(hub, write, tmp_path, monkeypatch):
    line = f"data=text data.path={write('a.txt', 'words ' * 99)} data.tokenizer=acme/words"
    before = write_tokenizer(hub.root / "acme/words").encode("tide", add_special_tokens=False).ids
    first = checked(line)
    hub.move_on(NEWER)
    after = write_tokenizer(hub.root / "acme/words", reverse=True).encode("tide", add_special_tokens=False).ids
    hub.take_requests(monkeypatch, tmp_path / "hf")  # as a later command
    second = checked(line)
    assert [(each.data.tokenizer_revision, ids(each)) for each in (first, second)] == [(COMMIT, before), (NEWER, after)]

    for name, content in tokenizer_copy(first.data).items():
        write(checkpoint_dir(RunFolder(tmp_path / "run"), 1) / TOKENIZER / name, content)
    monkeypatch.setattr(RunFolder, "saved_steps", lambda _: [1])
    unpinned = updated(first, {"run.dir": str(tmp_path / "run"), "data.tokenizer_revision": None})
    assert ids(resolve_tokenizer(unpinned, frozenset())) == before  # as an earlier release stored it

    hub.take_requests(monkeypatch, tmp_path / "on another node")
    assert ids(first) == before


def test_a_tokenizer_on_the_hub_needs_no_definition_and_is_asked_for_once(hub, write, converting_here):
    (hub.root / "acme/merges").mkdir()
    tokenizer_forms.vocabulary_and_merges(hub.root / "acme/merges")
    config = checked(f"data=text data.path={write('a.txt', 'words ' * 99)} data.tokenizer=acme/merges")
    hub.requests.clear()
    assert (ids(config), hub.requests) == ([tokenizer_forms.VOCABULARY["tide"]], [])


def test_a_stream_keeps_its_commit_and_a_resume_on_another_is_refused(hub, write):
    line = "data=hub data.path=acme/text"
    write("hub/acme/text/train.jsonl", json.dumps({"text": "old " * 99}))
    first = checked(line)
    hub.move_on(NEWER)
    write("hub/acme/text/train.jsonl", json.dumps({"text": "new " * 99}))
    second = checked(f"{line} data.revision=main")
    samples = [bytes(open_loader(each, 0).next_step()[0].inputs[0].tolist()) for each in (first, second)]
    assert ([first.data.revision, second.data.revision], samples) == ([COMMIT, NEWER], [b"old ", b"new "])
    with pytest.raises(Refusal, match=f"Use data.revision={COMMIT}"):
        source_of(second).check_unchanged(second, first.data, "1 shards")


def test_cached_chats_follow_the_hub_and_serve_without_it(hub, write):
    def publish(name, answer):
        turns = [{"role": "user", "content": name}, {"role": "assistant", "content": answer}]
        write(f"hub/acme/{name}/train.jsonl", json.dumps({"messages": turns}))

    def prepared():
        line = "hw=cpu task=preprocess data=chat data.path=[acme/a,acme/b] data.chat_template=raw"
        config = api.check(api.compose(line.split())).config
        return revision_of(config.data, "acme/b"), source_of(config).prepare(config, lambda *_: None).trained_tokens

    publish("a", "Yes"), publish("b", "No")
    assert prepared() == (COMMIT, 4 + 3)
    hub.move_on(NEWER)
    publish("b", "Never")
    assert prepared() == (NEWER, 4 + 6)
    hub.close()
    assert prepared() == (NEWER, 4 + 6)


@pytest.mark.parametrize("key", ["data.revision", "data.tokenizer_revision"])
def test_a_revision_of_what_is_not_on_the_hub_is_refused(key, write):
    with pytest.raises(Refusal, match=f"{key} is for a"):
        checked(f"data=text data.path={write('a.txt', 'words ' * 99)} {key}=main")
