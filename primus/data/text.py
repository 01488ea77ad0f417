"""Numbers the samples of local text: sources mixed by weight, and each shuffled anew for every epoch."""

import bisect
import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence

from primus.config.schema import RunConfig
from primus.data.batches import Tokens
from primus.data.identity import identify
from primus.data.indexed import Corpus
from primus.data.order import mixed, shares_of_the_rest, shuffled
from primus.data.prepare import count_samples, prepare_texts


class Pool:
    """The samples of some runs of tokens, one after another. A sample's last token is the next's first."""

    def __init__(self, runs: Sequence[Tokens], seq_len: int) -> None:
        self._runs, self._seq_len = runs, seq_len
        self._starts = [0, *itertools.accumulate(count_samples(run, seq_len) for run in runs)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Tokens:
        run = bisect.bisect_right(self._starts, index) - 1
        start = (index - self._starts[run]) * self._seq_len
        return self._runs[run][start : start + self._seq_len + 1]

    def spread(self, most: int) -> list[Tokens]:
        """Up to `most` samples, evenly spaced so that they stand for the whole."""
        count = min(most, len(self))
        return [self[number * len(self) // count] for number in range(count)]


def text_corpus(config: RunConfig) -> Corpus:
    data = config.data
    texts, evaluation = prepare_texts(config)
    shares = shares_of_the_rest(data.weights or [1])
    pools = _pools(config, [text.training for text in texts])

    def training_sample(index: int) -> Tokens:
        source, number = mixed(index, shares)
        pool = pools[source]
        epoch, place = divmod(number, len(pool))
        return pool[shuffled(place, len(pool), (config.seed, source, epoch)) if data.shuffle else place]

    if evaluation:
        held_out = Pool([evaluation.held_out], config.train.seq_len).spread(config.eval.samples)
    else:
        counts = Counter(mixed(index, shares)[0] for index in range(config.eval.samples))
        ends = _pools(config, [text.held_out for text in texts])
        held_out = [sample for source, pool in enumerate(ends) for sample in pool.spread(counts[source])]

    settings = {
        "data.shuffle": data.shuffle,
        "data.weights": list(data.weights) if data.weights else None,
        "data.holdout": 0 if evaluation else data.holdout or 0,
    }
    fingerprint = hashlib.sha256(" ".join(text.index.sha256 for text in texts).encode()).hexdigest()
    return Corpus(training_sample, held_out.__getitem__, len(held_out), identify(config, fingerprint, settings))


def _pools(config: RunConfig, runs: list[Tokens]) -> list[Pool]:
    """A pool for each weight. With no weights there is one, so an epoch has every sample once."""
    groups = [[run] for run in runs] if config.data.weights else [runs]
    return [Pool(group, config.train.seq_len) for group in groups]
