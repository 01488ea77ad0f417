"""What loaders share: the order of samples, a rank's batches, a position to resume from, and prefetching."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from primus.config.convert import spell
from primus.config.schema import RunConfig
from primus.data import IGNORED, Batch, Loader, VideoBatch
from primus.errors import Refusal
from primus.plugins import source_of

T = TypeVar("T")
Tokens = NDArray[np.integer]
"""A run of token ids. A sample is `seq_len + 1` of them: inputs and labels, one token apart."""
START_ANEW = "start a new run from this one's weights with checkpoint.init_from"
Batches = Sequence[Batch | VideoBatch]
ROUNDS = 6
"""Any change to the permutation gives other samples to the runs that resume."""


def own_samples(config: RunConfig, dp_rank: int) -> range:
    """The places in a step's global batch that this rank works on."""
    count = config.train.local_batch_size * config.train.grad_accum
    return range(dp_rank * count, (dp_rank + 1) * count)


def to_batches(config: RunConfig, samples: Sequence[Tokens], n_batches: int) -> list[Batch]:
    """The samples in order, and then rows that count for nothing until the batches are full."""
    shape = (n_batches, config.train.local_batch_size, config.train.seq_len)
    inputs = np.zeros(shape, np.int64)
    labels = np.full(shape, IGNORED, np.int64)
    for index, sample in enumerate(samples):
        row = divmod(index, config.train.local_batch_size)
        inputs[row][: len(sample) - 1], labels[row][: len(sample) - 1] = sample[:-1], sample[1:]
    return [Batch(*pair) for pair in zip(inputs, labels, strict=True)]


def held_out_batches(config: RunConfig, dp_rank: int, sample: Callable[[int], Tokens], count: int) -> list[Batch]:
    """This rank's share of `count` samples."""
    return [to_batches(config, list(map(sample, own)), 1)[0] for own in shared_out(config, dp_rank, range(count))]


def shared_out(config: RunConfig, dp_rank: int, samples: Sequence[T]) -> list[Sequence[T]]:
    """This rank's, batch by batch. Every rank gets as many batches, or collectives would hang."""
    dp, size = config.parallelism.dp, config.train.local_batch_size
    return [samples[start + dp_rank : start + dp * size : dp] for start in range(0, len(samples), dp * size)]


def identify(config: RunConfig, fingerprint: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The keys that decide the order of the samples, and a `fingerprint` of the tokens themselves."""
    shared = {"data.kind": source_of(config).name, "seed": config.seed}
    shared |= {"train.seq_len": config.train.seq_len} if config.unit == "tokens" else {}
    return {"settings": shared | settings, "fingerprint": fingerprint}


def require_same_data(saved: dict[str, Any], current: dict[str, Any]) -> None:
    for key, now in current["settings"].items():
        then = saved["settings"].get(key, now)
        if then != now:
            raise Refusal(
                f"The checkpoint was saved with {key}={spell(then)} and this run has {spell(now)}, "
                f"so it would not go on with the same samples. Use {key}={spell(then)}, or {START_ANEW}."
            )
    if saved["fingerprint"] != current["fingerprint"]:
        raise changed_data() if "train.seq_len" in current["settings"] else changed_clips()


def changed_data() -> Refusal:
    return Refusal(
        "The tokens are not those that the checkpoint was trained on: the text, data.field, the chat template or "
        f"data.tokenizer has changed. Put it back as it was, or {START_ANEW}."
    )


def changed_clips() -> Refusal:
    return Refusal(
        "The clips are not those that the checkpoint was trained on: some were added, removed, changed or "
        f"captioned anew. Put them back as they were, or {START_ANEW}."
    )


@dataclass(frozen=True)
class Corpus:
    """Samples as pure functions of their number, which is why no layout can change their order."""

    training_sample: Callable[[int], Tokens]
    """Defined for every number from 0: epochs follow one another."""
    held_out_sample: Callable[[int], Tokens]
    n_held_out: int
    identity: dict[str, Any]


@dataclass
class IndexedLoader:
    config: RunConfig
    dp_rank: int
    corpus: Corpus
    next_sample: int = 0

    def next_step(self) -> list[Batch]:
        places = own_samples(self.config, self.dp_rank)
        samples = [self.corpus.training_sample(self.next_sample + place) for place in places]
        self.next_sample += self.config.global_batch_size
        return to_batches(self.config, samples, self.config.train.grad_accum)

    def held_out(self) -> list[Batch]:
        corpus = self.corpus
        return held_out_batches(self.config, self.dp_rank, corpus.held_out_sample, corpus.n_held_out)

    def position(self) -> dict[str, Any]:
        return {"identity": self.corpus.identity, "next_sample": self.next_sample}

    def seek(self, position: dict[str, Any]) -> None:
        require_same_data(position["identity"], self.corpus.identity)
        self.next_sample = position["next_sample"]


class Prefetcher:
    """A loader that works one step ahead. Its position stays that of the steps handed out."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._thread = loader, ThreadPoolExecutor(1, "data")
        self._ahead: Future[tuple[Batches, dict[str, Any]]] | None = None
        self._position: dict[str, Any] | None = None

    def next_step(self) -> Batches:
        """An error is raised for the step that it belongs to, so one past the run's end is never seen."""
        batches, self._position = self._ahead.result() if self._ahead else self._fetch()
        self._ahead = self._thread.submit(self._fetch)
        return batches

    def held_out(self) -> Batches:
        return self._thread.submit(self._loader.held_out).result()

    def position(self) -> dict[str, Any]:
        return self._position or self._loader.position()

    def seek(self, position: dict[str, Any]) -> None:
        self._thread.submit(self._loader.seek, position).result()
        self._ahead = self._position = None

    def _fetch(self) -> tuple[Batches, dict[str, Any]]:
        return self._loader.next_step(), copy.deepcopy(self._loader.position())


def shuffled(index: int, count: int, key: object) -> int:
    """Item `index` of a permutation of `range(count)`, which `key`'s text decides.

    A Feistel network permutes the numbers below the next power of 4. Applying it again until the result
    is below `count` ("cycle walking") leaves a permutation of those.
    """
    half_bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_number in range(ROUNDS):
            digest = hashlib.blake2b(f"{key}/{round_number}/{right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest)) & mask
        index = left << half_bits | right
        if index < count:
            return index


def shares_of_the_rest(weights: Sequence[float]) -> list[Fraction]:
    """Each weight as a share of itself and those after it: the form that `mixed` takes."""
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact[number:]) for number, weight in enumerate(exact)]


def mixed(index: int, shares: Sequence[Fraction]) -> tuple[int, int]:
    """The source that sample `index` comes from, and how many that source has given before.

    Each source takes its share, evenly spaced, of the places that those before it have left.
    """
    for source, share in enumerate(shares[:-1]):
        taken = math.floor(index * share)
        if math.floor((index + 1) * share) > taken:
            return source, taken
        index -= taken
    return len(shares) - 1, index
