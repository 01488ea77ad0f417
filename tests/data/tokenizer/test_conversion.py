"""Whatever files a tokenizer comes as, a run gets the ids of transformers' `AutoTokenizer`, and keeps to them."""

import json
import shutil
from dataclasses import replace

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from primus.config.convert import updated
from primus.config.schema.data import Data
from primus.data.text.cache import cache_folder
from primus.data.text.sources import training_sources
from primus.data.tokenizer import conversion, load_tokenizer, save_tokenizer, store, tokenizer_copy
from primus.data.tokenizer.resolve import pin_tokenizer
from primus.errors import Refusal
from primus.runs.checkpoints import TOKENIZER, checkpoint_dir
from primus.runs.folder import RunFolder
from tests.support import tokenizer_forms as forms
from tests.support.command import primus, succeed
from tests.support.forked_ranks import python_path

SAMPLE = "The tide, 1234 tide.  Cafe\u0301 文字\n\n<think>tide</think> <s> </s>x <|endoftext|>tide"
AS_BEFORE = [forms.as_it_is]
OTHERS = [
    *(forms.opened_by_two_tokens, forms.with_a_bos_that_only_its_settings_ask_for, forms.that_splits_special_tokens),
    *(forms.with_tokens_only_in_its_settings, forms.with_a_token_that_its_settings_let_take_spaces),
    *(forms.with_tokens_in_files_of_the_older_form, forms.that_its_class_rebuilds, forms.that_its_model_type_rebuilds),
    forms.with_no_class_but_its_models,
]
WITHOUT_A_DEFINITION = [forms.vocabulary_and_merges, forms.sentencepiece, forms.tiktoken]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    """Makes this process forget every tokenizer that it has read."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(store, "_recent", {})
    monkeypatch.setattr(store, "run_context", store.RunContext())
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def ours(folder, **keys):
    tokenizer = load_tokenizer(Data(tokenizer=str(folder), **keys))
    return [*tokenizer.prefix, *tokenizer.encode([SAMPLE])[0].tolist()], tokenizer.eos_id


def theirs(folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    return tokenizer(SAMPLE).input_ids, tokenizer.eos_token_id


def written(folder, contents):
    folder.mkdir(parents=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return folder


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("form", [*AS_BEFORE, *OTHERS, *WITHOUT_A_DEFINITION])
def test_a_run_its_checkpoint_and_its_export_have_the_ids_of_transformers(form, folder, tmp_path, converting_here):
    form(folder)
    data, expected = Data(tokenizer=str(folder)), theirs(folder)
    assert ours(folder) == expected
    assert ours(written(tmp_path / "copy", tokenizer_copy(data))) == expected
    original = {"config.json": b"{}"} | files_in(folder)
    save_tokenizer(data, export := written(tmp_path / "export", {"config.json": original["config.json"]}))
    assert files_in(export) == original
    assert len(converting_here) <= 1


@pytest.mark.parametrize("form", [*AS_BEFORE, *OTHERS])
def test_an_earlier_run_keeps_its_ids_and_its_cache_serves_only_for_the_same(form, folder, write, converting_here):
    form(folder)
    plain = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(SAMPLE, add_special_tokens=False).ids
    data = Data(kind="text", path=str(write("a.txt", SAMPLE)), tokenizer=str(folder), reader_version=2)
    assert load_tokenizer(data).encode([SAMPLE])[0].tolist() == plain
    caches = {cache_folder(each, *training_sources(each)) for each in (data, replace(data, reader_version=3))}
    is_the_same = form in AS_BEFORE
    assert (len(caches) == 1, ours(folder, reader_version=2) == theirs(folder)) == (is_the_same, is_the_same)


def test_a_class_that_rebuilds_the_same_definition_keeps_the_earlier_cache(folder, write, converting_here):
    forms.definition(folder, tokenizer_class="GPT2TokenizerFast")
    data = Data(kind="text", path=str(write("a.txt", SAMPLE)), tokenizer=str(folder))
    assert len({cache_folder(each, *training_sources(each)) for each in (data, replace(data, reader_version=2))}) == 1
    assert converting_here


@pytest.mark.parametrize(("name", "version"), [("bytes", 3), (forms.that_its_class_rebuilds, 2), (forms.tiktoken, 3)])
def test_an_export_whose_own_files_would_give_other_ids_gets_generic_ones(
    name, version, folder, tmp_path, converting_here
):
    if name != "bytes":
        name(folder)
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        forms.write_json(folder, tokenizer_config=settings if version == 2 else {"eos_token": "</s>"})
    data = Data(tokenizer=name if name == "bytes" else str(folder), reader_version=version)
    save_tokenizer(data, export := written(tmp_path / "export", {"config.json": b'{"model_type": "gpt2"}'}))
    assert theirs(export) == ours(data.tokenizer, reader_version=version)


def test_a_class_that_would_drop_text_gives_way_to_the_definition(folder, converting_here):
    engine = forms.definition(folder, tokenizer_class="GemmaTokenizer")
    with pytest.raises(Exception, match="Unk token"):  # it writes a space as a token that this vocabulary lacks
        theirs(folder)
    assert ours(folder)[0] == engine.encode(SAMPLE).ids


def test_a_tokenizers_own_code_runs_only_if_it_is_trusted(folder, configure, tmp_path, converting_here):
    forms.tiktoken_with_code_of_its_own(folder)
    with pytest.raises(Refusal, match=r"add data\.trust_remote_code=true"):
        ours(folder)
    pin_tokenizer(config := configure("a.txt", tokenizer=str(folder), trust_remote_code=True))
    assert ours(folder) == theirs(folder, trust_remote_code=True)
    copy = written(tmp_path / "copy", tokenizer_copy(config.data))
    pin_tokenizer(configure())  # an export trusts nothing
    save_tokenizer(Data(tokenizer=str(copy)), export := written(tmp_path / "export", {}))
    assert files_in(export) == files_in(folder)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        (forms.as_it_is, "tokenizer.json"),
        (forms.as_it_is, "tokenizer_config.json"),
        (forms.sentencepiece, "tokenizer.model"),
        (forms.vocabulary_and_merges, "vocab.json"),
    ],
)
def test_a_file_that_is_cut_short_is_refused(form, name, folder, converting_here):
    form(folder)
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    with pytest.raises(Refusal, match=r"Save or download it"):
        ours(folder)


def test_a_resume_keeps_its_tokenizers_spec_under_another_transformers(folder, configure, monkeypatch, converting_here):
    forms.that_its_class_rebuilds(folder)
    config = updated(configure("a.txt", tokenizer=str(folder)), {"run.dir": "run"})
    began_with = ours(folder)
    written(checkpoint_dir(RunFolder(config.folder), 1) / TOKENIZER, tokenizer_copy(config.data))
    monkeypatch.setattr(RunFolder, "saved_steps", lambda _: [1])
    monkeypatch.setattr(store, "transformers_version", lambda: "99")
    monkeypatch.setattr(store, "convert", lambda name, files, *_, **__: conversion.read_directly(name, files, None))
    assert ours(folder) != began_with
    pin_tokenizer(config)
    assert ours(folder) == began_with


def write_model(folder):
    """Returns a config that TorchTitan can build, beside weights that a dry run takes for a placeholder."""
    forms.write_json(folder, config={"model_type": "llama", "vocab_size": 288, **SIZES})
    (folder / "model.safetensors").touch()
    return f"model={folder} hw=cpu"


def test_weights_are_fed_their_own_tokens_and_never_bytes_unasked(folder, write):
    line = f"{write_model(folder)} data=text data.path={write('book.txt', 'tide.' * 200)} train.seq_len=8"
    assert "no other tokenizer. Give data.tokenizer" in primus(f"{line} dry_run=true").text
    succeed(f"{line} data.tokenizer=bytes dry_run=true")
    forms.vocabulary_and_merges(folder)
    assert "401 tokens in 1 documents" in succeed(f"{line} task=preprocess checkpoint.init_from=null").text
    store._recent.clear()
    shutil.copytree(folder, "moved")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(conversion, "subprocess")  # the cache has it
        assert ours("moved") == theirs(folder)


def test_a_chat_has_the_tokens_that_only_the_settings_add(folder, write, converting_here):
    forms.with_tokens_only_in_its_settings(folder)
    turns = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "<think>a</think>"}]
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    chats = write("a.jsonl", json.dumps({"messages": turns}))
    done = succeed(f"task=preprocess data=chat data.path={chats} data.tokenizer={folder}")
    assert "; 4 count in the loss" in done.text
    assert len(AutoTokenizer.from_pretrained(folder)("<think>a</think></s>").input_ids) == 4


def test_transformers_4_is_refused_before_the_launch(folder, write, monkeypatch):
    write("old/transformers-4.57.6.dist-info/METADATA", "Name: transformers\nVersion: 4.57.6\n")
    monkeypatch.syspath_prepend(folder.parent / "old")
    forms.that_its_class_rebuilds(folder)
    for line in ("backend=transformers", f"data=text data.path={write('a.txt', SAMPLE)} data.tokenizer={folder}"):
        done = primus(f"hw=cpu {line} run.dir=run")
        assert (done.status, "needs transformers 5.10 or later, and this Python has 4.57.6" in done.text) == (2, True)
    assert not (folder.parent / "run").exists()
    done = primus(f"hw=cpu backend=transformers +env.PYTHONPATH={python_path(folder.parent / 'old')} run.dir=run")
    assert (done.status, "this Python has 4.57.6" in done.text) == (1, True)  # only the ranks could tell
