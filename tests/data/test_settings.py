"""What is refused before a run starts, and how paths are made absolute."""

import pytest

from primus.config.schema import Config
from primus.config.schema.data import Data
from primus.data.settings import absolute_paths, check_data
from primus.data.text.sources import training_sources
from primus.errors import Refusal

MISTAKES = [
    ({"kind": "text"}, "data=text needs data.path"),
    ({"path": "in/story.txt", "kind": "mock"}, "data.path has no effect with data=mock. Use data=text"),
    ({"path": "in/story.txt", "subset": "en"}, "data.subset has no effect with data=text. Use data=hub"),
    ({"path": "in/stroy.txt"}, "does not exist. Did you mean story.txt"),
    ({"path": "x" * 300 + "/a.txt"}, "Cannot read .* File name too long"),
    ({"path": "in/*.csv"}, "matches no file"),
    ({"path": "report.pdf"}, "other types, such as report.pdf. Primus reads .txt"),
    ({"path": "empty.txt"}, "holds no text"),
    ({"path": "table.csv"}, "The columns are: 'id', 'body'"),
    ({"path": "table.csv", "field": "bdy"}, "Did you mean body"),
    ({"path": "links"}, "Cannot read links/gone.txt"),
    ({"path": "in", "weights": (1.0, 2.0)}, "data.weights has 2 entries and data.path has 1"),
    ({"path": "in", "every": 5}, "nothing to evaluate on"),
    ({"path": "in", "eval_path": "in/story.txt"}, "story.txt is in both data.path=in and data.eval_path"),
    ({"path": "in", "eval_path": "nowhere"}, "data.eval_path=nowhere does not exist"),
    ({"path": "in", "cache_dir": "in/tokens"}, "data.cache_dir=in/tokens is inside data.path=in"),
    ({"path": "in", "vocab": 256}, "has 257 tokens.* model.vocab_size=257"),
    ({"path": "in", "tokenizer": "in"}, "has no tokenizer.json"),
    ({"path": "in", "tokenizer": "table.csv"}, "cannot be loaded"),
    ({"path": "in", "tokenizer": "/no/such/folder"}, "does not exist"),
    ({"path": "in", "tokenizer": "not a name"}, "neither a folder nor a Hugging Face name"),
    ({"kind": "hub", "path": ["a/b", "c/d"]}, "streams one dataset"),
    ({"kind": "hub", "every": 5, "eval_split": "train"}, "is the split that is trained on"),
]


@pytest.fixture
def files(write, tmp_path, monkeypatch):
    write("in/story.txt", "Once upon a time")
    write("report.pdf", b"%PDF")
    write("empty.txt", "\n")
    write("table.csv", "id,body\n1,hello\n")
    (write("links/a.txt", "fine").parent / "gone.txt").symlink_to("nowhere")
    monkeypatch.chdir(tmp_path)


def located(data):
    return absolute_paths(Config(data=data)).data


@pytest.mark.parametrize(("settings", "message"), MISTAKES)
def test_a_mistake_is_refused_with_its_cause(settings, message, files, configure):
    with pytest.raises(Refusal, match=message):
        check_data(configure(**settings), offline=True)


def test_a_check_writes_no_cache(files, configure, token_cache):
    check_data(configure(["in", "table.csv"], field="body", weights=(1.0, 2.0), vocab=257), offline=False)
    assert not token_cache.exists()


def found(path):
    data = located(Data(kind="text", path=path))
    assert located(data) == data
    return list(training_sources(data)[0].files)


@pytest.mark.parametrize("path", ["a.txt", "*.txt", ".", "~/a.txt", "~/**/*.txt"])
def test_only_what_the_user_typed_is_a_glob(path, write, monkeypatch):
    file = write("run[1]*/a.txt", "mine")
    write("run1/a.txt", "what the folder's name would match")
    monkeypatch.chdir(file.parent)
    monkeypatch.setenv("HOME", str(file.parent))
    assert found(path) == [file]


def test_a_file_is_read_once_however_many_links_lead_to_it(write):
    file = write("in/a.txt", "text")
    (file.parent / "loop").symlink_to(file.parent)
    (file.parent / "same.txt").symlink_to(file)
    assert found(str(file.parent)) == [file]


def test_local_folders_become_absolute_and_hub_names_stay(files, tmp_path):
    local = located(Data(kind="hub", path="in", tokenizer="./tok", cache_dir="cache"))
    assert [local.path, local.tokenizer, local.cache_dir] == [str(tmp_path / n) for n in ("in", "tok", "cache")]
    named = Data(kind="hub", path="allenai/c4", tokenizer="openai-community/gpt2")
    assert located(named) == named
