"""Numbers the samples of local text: sources mixed by weight, and each shuffled anew for every epoch."""

import bisect
import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence

from primus.config.schema import RunConfig
from primus.data.loaders import Corpus, Tokens, identify
from primus.data.order import mixed, shares_of_the_rest, shuffled
from primus.data.prepare import Text, count_samples, prepare_texts
from primus.data.text.cache import Index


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
    texts, evaluation = prepare_texts(config)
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


def fingerprint_of(indexes: Sequence[Index]) -> str:
    return hashlib.sha256(" ".join(index.sha256 for index in indexes).encode()).hexdigest()


def _pools(config: RunConfig, texts: list[Text], *, held_out: bool) -> list[Pool]:
    """A pool for each weight. With no weights there is one, so an epoch has every sample once."""
    groups = [[text] for text in texts] if config.data.weights else [texts]
    return [Pool(group, config.train.seq_len, held_out=held_out) for group in groups]
