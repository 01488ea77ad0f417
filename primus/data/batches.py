"""Which samples a rank takes, and how they become its batches."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from primus.config.schema import RunConfig
from primus.data.protocol import IGNORED, Batch

Tokens = NDArray[np.integer]
"""A run of token ids. A sample is `seq_len + 1` of them: inputs and labels, one token apart."""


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
        inputs[row], labels[row] = sample[:-1], sample[1:]
    return [Batch(*pair) for pair in zip(inputs, labels, strict=True)]


def held_out_batches(config: RunConfig, dp_rank: int, sample: Callable[[int], Tokens], count: int) -> list[Batch]:
    """This rank's share of `count` samples. Every rank gets as many batches, or collectives would hang."""
    dp = config.parallelism.dp
    n_batches = -(-count // (dp * config.train.local_batch_size))
    return to_batches(config, [sample(index) for index in range(dp_rank, count, dp)], n_batches)
