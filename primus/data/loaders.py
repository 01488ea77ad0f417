"""What loaders share: a rank's batches, a position to resume or branch from, and prefetching."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from primus.config.convert import format_value
from primus.config.schema import RunConfig
from primus.data.base import Loader
from primus.data.batches import IGNORED, Batch
from primus.errors import Refusal
from primus.plugins import source_of

if TYPE_CHECKING:
    from primus.data.video.batch import DiffusionBatch

T = TypeVar("T")
Tokens = NDArray[np.integer]
"""A run of token ids. A sample is `seq_len + 1` of them: inputs and labels, one token apart."""
DOCUMENT_START = 2**31
"""A bit in the id of a document's first token, where documents are isolated."""
START_ANEW = "go on in a new run with the branch verb"
Batches = Sequence["Batch | DiffusionBatch"]
GOES_ON = "The data goes on where the parent left it."
WITH_CONTENTS = "+"
"""In a fingerprint, this joins a quick description of the files to a hash of all that they hold."""
SOURCES = "sources"
"""In a position, each source's tokens and epochs by its name. Only data-parallel rank 0 need report it."""


def own_samples(config: RunConfig, dp_rank: int) -> range:
    """The places in a step's global batch that this rank works on."""
    count = config.train.local_batch_size * config.train.grad_accum
    return range(dp_rank * count, (dp_rank + 1) * count)


def to_batches(config: RunConfig, samples: Sequence[Tokens], n_batches: int) -> list[Batch]:
    """The samples in order, and then rows that count for nothing until the batches are full."""
    shape = (n_batches, config.train.local_batch_size, config.train.seq_len)
    inputs = np.zeros(shape, np.int64)
    labels = np.full(shape, IGNORED, np.int64)
    starts = np.zeros(shape, bool)
    for index, sample in enumerate(samples):
        row, own = divmod(index, config.train.local_batch_size), slice(len(sample) - 1)
        ids, is_first = np.asarray(sample, np.int64), np.zeros(len(sample), bool)
        if config.isolates_documents:
            ids, is_first = ids % DOCUMENT_START, ids >= DOCUMENT_START
        inputs[row][own], labels[row][own] = ids[:-1], np.where(is_first[1:], IGNORED, ids[1:])
        starts[row][own] = is_first[:-1]
    if not config.isolates_documents:
        return [Batch(*pair) for pair in zip(inputs, labels, strict=True)]
    places = np.arange(config.train.seq_len)
    positions = places - np.maximum.accumulate(np.where(starts, places, 0), -1)
    return [Batch(*pair, positions=own) for *pair, own in zip(inputs, labels, positions, strict=True)]


def with_starts_after(eos_id: int, tokens: Tokens) -> Tokens:
    marked = tokens.astype(np.uint32)
    marked[1:][marked[:-1] % DOCUMENT_START == eos_id] |= DOCUMENT_START
    return marked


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


def require_same_data(saved: dict[str, Any], current: dict[str, Any], but: Sequence[str] = ()) -> None:
    for key, now in current["settings"].items():
        then = saved["settings"].get(key, now)
        if then != now and key not in but:
            raise Refusal(
                f"The checkpoint was saved with {key}={format_value(then)} and this run has {format_value(now)}, "
                f"so it would not go on with the same samples. Use {key}={format_value(then)}, or {START_ANEW}."
            )
    if not is_same_fingerprint(saved["fingerprint"], current["fingerprint"]):
        raise changed_data() if "train.seq_len" in current["settings"] else changed_clips()


def is_same_fingerprint(saved: str, current: str) -> bool:
    """An earlier release's checkpoints lack the hash of the whole content, and the rest is all that they can tell."""
    return saved in (current, current.partition(WITH_CONTENTS)[0])


def changed_data() -> Refusal:
    return Refusal(
        "The tokens are not those that the checkpoint was trained on: the files, data.field, the chat template or "
        f"data.tokenizer has changed. Put it back as it was, or {START_ANEW}."
    )


def changed_clips() -> Refusal:
    return Refusal(
        "The clips are not those that the checkpoint was trained on: some were added, removed, changed or "
        f"captioned anew, or model.video.encoders has changed. Put them back as they were, or {START_ANEW}."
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

    def carry_over(self, position: dict[str, Any], parent: RunConfig) -> list[str]:
        require_same_data(position["identity"], self.corpus.identity, but=["train.seq_len"])
        # Shorter samples may be cut from the same tokens, so more of them are behind it.
        scaled = -(-position["next_sample"] * parent.train.seq_len // self.config.train.seq_len)
        self.next_sample = max(position["next_sample"], scaled)
        return [GOES_ON]


class Consumption:
    """The tokens that each source has given, over a run and those that it branched from."""

    def __init__(self, paths: Sequence[str], fingerprints: Sequence[str], sizes: Sequence[int]) -> None:
        """`sizes` is each one's tokens in an epoch."""
        shared = os.path.commonpath([Path(path).parent for path in paths]) if all(map(os.path.isabs, paths)) else ""
        self.names = [os.path.relpath(path, shared) if shared else path for path in paths]
        self._sizes, self._tokens = sizes, Counter[str]()
        # Two paths may hold the same tokens.
        self._keys = [f"{each}/{fingerprints[:at].count(each)}" for at, each in enumerate(fingerprints)]

    def add(self, source: int, tokens: int) -> None:
        self._tokens[self._keys[source]] += tokens

    def position(self) -> dict[str, Any]:
        figures = zip(self.names, (self._tokens[key] for key in self._keys), self._sizes, strict=True)
        shown = {name: {"tokens": tokens, "epochs": tokens / max(size, 1)} for name, tokens, size in figures}
        return {"consumed": dict(self._tokens), SOURCES: shown}

    def seek(self, position: dict[str, Any]) -> None:
        self._tokens = Counter(position.get("consumed", {}))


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

    def carry_over(self, position: dict[str, Any], parent: RunConfig) -> list[str]:
        """Before the first step. A loader that knows nothing of branches can still go on with the same data."""
        if carry_over := getattr(self._loader, "carry_over", None):
            return carry_over(position, parent)
        self._loader.seek(position)
        return [GOES_ON]

    def _fetch(self) -> tuple[Batches, dict[str, Any]]:
        return self._loader.next_step(), copy.deepcopy(self._loader.position())
