"""Gives each data-parallel rank its samples, and turns samples into batches."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from primus.config.schema import Config, RunConfig
from primus.data.batches import IGNORED, Batch
from primus.data.readers.token_ids import DOCUMENT_START, Tokens

T = TypeVar("T")


def own_samples(config: Config, dp_rank: int) -> range:
    """Returns the places in a step's global batch that this rank works on."""
    count = config.train.local_batch_size * config.train.grad_accum
    return range(dp_rank * count, (dp_rank + 1) * count)


def to_batches(config: RunConfig, samples: Sequence[Tokens], n_batches: int) -> list[Batch]:
    """Puts the samples into `n_batches` batches, in order. Rows that are left over have `IGNORED` labels."""
    shape = (n_batches, config.train.local_batch_size, config.train.seq_len)
    inputs = np.zeros(shape, np.int64)
    labels = np.full(shape, IGNORED, np.int64)
    starts = np.zeros(shape, bool)
    for index, sample in enumerate(samples):
        row, columns = divmod(index, config.train.local_batch_size), slice(len(sample) - 1)
        ids, is_first = np.asarray(sample, np.int64), np.zeros(len(sample), bool)
        if config.isolates_documents:
            ids, is_first = ids % DOCUMENT_START, ids >= DOCUMENT_START
        inputs[row][columns], labels[row][columns] = ids[:-1], np.where(is_first[1:], IGNORED, ids[1:])
        starts[row][columns] = is_first[:-1]
    if not config.isolates_documents:
        return [Batch(*pair) for pair in zip(inputs, labels, strict=True)]
    places = np.arange(config.train.seq_len)
    positions = places - np.maximum.accumulate(np.where(starts, places, 0), -1)
    return [Batch(*pair, positions=each) for *pair, each in zip(inputs, labels, positions, strict=True)]


def held_out_batches(config: RunConfig, dp_rank: int, sample: Callable[[int], Tokens], count: int) -> list[Batch]:
    """Returns this rank's batches of the samples numbered from 0 to `count`."""
    return [
        to_batches(config, list(map(sample, numbers)), 1)[0] for numbers in shared_out(config, dp_rank, range(count))
    ]


def shared_out(config: Config, dp_rank: int, samples: Sequence[T]) -> list[Sequence[T]]:
    """Returns this rank's samples, as one list for each batch.

    Every rank gets as many batches, even if some are empty, or collectives would hang.
    """
    dp, size = config.parallelism.dp, config.train.local_batch_size
    return [samples[start + dp_rank : start + dp * size : dp] for start in range(0, len(samples), dp * size)]
