"""Configs, files and tokenizers for the data tests."""

import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from primus.config.schema import RunConfig
from primus.config.schema.data import Data
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.config.schema.training import Eval, Train
from primus.data.base import open_loader
from primus.data.text.prepare import prepare_texts
from primus.data.text.sources import training_sources
from primus.worker.startup.convert_tokenizer import convert_tokenizer
from tests.support.chats import published_templates, write_tokenizer_for


@pytest.fixture
def token_cache(tmp_path):
    return tmp_path / ".cache" / "primus" / "tokens"


@pytest.fixture
def configure(token_cache):
    """Returns a resolved config. Keywords that are not named here are keys of `data`."""

    def configure(path=None, *, dp=1, local=2, accum=1, seq_len=8, seed=0, vocab=512, every=0, samples=64, **data):
        if path:
            data["path"] = tuple(map(str, path)) if isinstance(path, list) else str(path)
        return RunConfig(
            seed=seed,
            model=Model(vocab_size=vocab),
            parallelism=Parallelism(dp_shard=dp),
            train=Train(seq_len=seq_len, local_batch_size=local, grad_accum=accum),
            eval=Eval(every=every, samples=samples),
            data=Data(**{"kind": "text" if path else "mock", "cache_dir": str(token_cache), **data}),
        )

    return configure


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def tokens_of(configure):

    def read(path, **data):
        config = configure(path, seq_len=1, **data)
        (text,), _ = prepare_texts(config, training_sources(config.data))
        return text.sample(text.training.start, text.training.stop, isolated=False, eos_id=None).tolist()

    return read


class Job:
    """The loaders of every data-parallel rank of a run. Samples come back as tuples of `seq_len + 1` tokens."""

    def __init__(self, config):
        self.loaders = [open_loader(config, rank) for rank in range(config.parallelism.dp)]

    def steps(self, count):
        return [self._samples(loader.next_step() for loader in self.loaders) for _ in range(count)]

    def samples(self, steps):
        return [sample for step in self.steps(steps) for sample in step]

    def held_out(self):
        return self._samples(loader.held_out() for loader in self.loaders)

    def position(self):
        union = {}
        for loader in self.loaders:
            for key, value in json.loads(json.dumps(loader.position())).items():
                assert union.setdefault(key, value) == value
        return union

    def seek(self, position):
        for loader in self.loaders:
            loader.seek(position)
        return self

    @staticmethod
    def _samples(batches_by_rank):
        samples = []
        for batch in (batch for batches in batches_by_rank for batch in batches):
            assert batch.inputs.dtype == batch.labels.dtype == np.int64
            for inputs, labels in zip(batch.inputs.tolist(), batch.labels.tolist(), strict=True):
                if set(labels) != {-100}:
                    assert inputs[1:] == labels[:-1]
                    samples.append((*inputs, labels[-1]))
        return samples


@pytest.fixture
def job(configure):
    return lambda *path, **settings: Job(configure(*path, **settings))


@pytest.fixture
def converting_here(monkeypatch):
    """Converts tokenizers in this process, which spares each an import of transformers, and lists their folders."""
    converted = []
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers_modules"]:
        monkeypatch.delitem(sys.modules, name)  # an earlier test's remote code, from a folder of its own

    def run(command, **_):
        *_, folder, answer, trusts_code = command
        converted.append(folder)
        convert_tokenizer(Path(folder), Path(answer), trusts_code=json.loads(trusts_code))
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr("primus.data.tokenizer.conversion.subprocess", SimpleNamespace(run=run, DEVNULL=None))
    return converted


@pytest.fixture
def word_tokenizer(tmp_path):
    """Writes a tokenizer in which the word `w7` has the id 7, and `<s>` and `</s>` come after the words."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    def word_tokenizer(words, name="words", **settings):
        vocabulary = {f"w{number}": number for number in range(words)} | {"<s>": words, "</s>": words + 1}
        engine = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
        engine.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        engine.add_special_tokens(["<s>", "</s>"])
        if settings.get("add_bos_token"):
            engine.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", words)])
        engine.enable_truncation(3)
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        engine.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return str(folder)

    return word_tokenizer


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Gives the folder of a tokenizer with one of TRL's templates."""

    @functools.cache
    def folder(name):
        return write_tokenizer_for(tmp_path_factory.mktemp(name), published_templates()[name])

    return folder
