"""Numbers the samples of local text: sources mixed by weight, and each shuffled anew for every epoch."""

import bisect
import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from primus.config.schema import RunConfig
from primus.config.schema.training import Data
from primus.data.documents import Piece, open_reading, read_pieces
from primus.data.files import training_sources
from primus.data.loaders import Corpus, Tokens, changed_data, identify, mixed, shares_of_the_rest, shuffled
from primus.data.prepare import Text, count_samples, prepare_texts, tokenised
from primus.data.text import PIECES_SAMPLED, cache
from primus.data.token_store import Index, read_index
from primus.data.tokenizer import encode_documents, needs_network, tokenizer_of
from primus.errors import Refusal


class Pool:
    """The samples of some texts, one after another. A sample's last token is the next's first."""

    def __init__(self, texts: Sequence[Text], seq_len: int, *, held_out: bool = False) -> None:
        self._texts, self._seq_len = texts, seq_len
        self._runs = [text.held_out if held_out else text.training for text in texts]
        self._starts = [0, *itertools.accumulate(count_samples(run, seq_len) for run in self._runs)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Tokens:
        run = bisect.bisect_right(self._starts, index) - 1
        start = (index - self._starts[run]) * self._seq_len
        return self._texts[run].blocks.checked(self._runs[run][start : start + self._seq_len + 1])

    def spread(self, most: int) -> list[Tokens]:
        """Up to `most` samples, evenly spaced so that they stand for the whole."""
        count = min(most, len(self))
        return [self[number * len(self) // count] for number in range(count)]


def text_corpus(config: RunConfig) -> Corpus:
    data = config.data
    texts, evaluation = prepare_texts(config, training_sources(data))
    shares = shares_of_the_rest(data.weights or [1])
    pools = _pools(config, texts, held_out=False)

    def training_sample(index: int) -> Tokens:
        source, number = mixed(index, shares)
        pool = pools[source]
        epoch, place = divmod(number, len(pool))
        return pool[shuffled(place, len(pool), (config.seed, source, epoch)) if data.shuffle else place]

    if evaluation:
        held_out = Pool([evaluation], config.train.seq_len, held_out=True).spread(config.eval.samples)
    else:
        counts = Counter(mixed(index, shares)[0] for index in range(config.eval.samples))
        ends = _pools(config, texts, held_out=True)
        held_out = [sample for source, pool in enumerate(ends) for sample in pool.spread(counts[source])]

    settings = {
        "data.shuffle": data.shuffle,
        "data.weights": list(data.weights) if data.weights else None,
        "data.holdout": 0 if evaluation else data.holdout or 0,
    }
    fingerprint = fingerprint_of([text.index for text in texts])
    return Corpus(training_sample, held_out.__getitem__, len(held_out), identify(config, fingerprint, settings))


def every_sample(config: RunConfig) -> list[Callable[[], Tokens]]:
    """All of `data.path` in order. The last sample of each path may be short."""
    seq_len, texts = config.train.seq_len, tokenised(config, training_sources(config.data), lambda done, total: None)
    return [
        partial(text.blocks.checked, text.training[start : start + seq_len + 1])
        for text in texts
        for start in range(0, len(text.training) - 1, seq_len)
    ]


def fingerprint_of(indexes: Sequence[Index]) -> str:
    return hashlib.sha256(" ".join(index.sha256 for index in indexes).encode()).hexdigest()


def require_same_text(config: RunConfig, trained: Data, fingerprint: str) -> None:
    data = config.data
    if config.dry_run and needs_network(data.tokenizer):
        return
    indexes = [read_index(cache.cache_folder(data, source)) for source in training_sources(data)]
    if not all(indexes):  # tokenising it all may be a job for the cluster, so its start stands for it
        require_same_tokens(config, trained, _first_pieces)
    elif fingerprint_of(list(filter(None, indexes))) != fingerprint:
        raise changed_data()


def require_same_tokens(config: RunConfig, trained: Data, texts: Callable[[Data], Iterable[list[Piece]]]) -> None:
    """Refuses a resume if the texts give other tokens than they did with the settings that were trained with."""
    if config.dry_run and needs_network(config.data.tokenizer):
        return

    def tokens(data: Data) -> list[Tokens]:
        heads, tokenizer = list(texts(data)), tokenizer_of(data)
        return [np.concatenate([np.empty(0, np.uint32), *encode_documents(tokenizer, head)]) for head in heads]

    now = tokens(config.data)
    try:
        then = tokens(trained)
    except Refusal:  # what it was trained with may have moved
        return
    for then_head, now_head in zip(then, now, strict=False):
        shared = max(min(len(then_head), len(now_head)) - 1, 0)  # the start of a file may end within a document
        if not np.array_equal(then_head[:shared], now_head[:shared]):
            raise changed_data()


def _first_pieces(data: Data) -> Iterator[list[Piece]]:
    for source in training_sources(data):
        with open_reading(source.files[0], data.field) as reading:
            yield list(itertools.islice(read_pieces(reading), PIECES_SAMPLED))


def _pools(config: RunConfig, texts: list[Text], *, held_out: bool) -> list[Pool]:
    """A pool for each weight. With no weights there is one, so an epoch has every sample once."""
    groups = [[text] for text in texts] if config.data.weights else [texts]
    return [Pool(group, config.train.seq_len, held_out=held_out) for group in groups]
