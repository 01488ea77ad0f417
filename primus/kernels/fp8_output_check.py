"""The start-up check of the output layer in FP8."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from primus.config.schema import RunConfig
from primus.kernels.checks import FastPath
from primus.kernels.comparison import powers_of_two
from primus.kernels.fp8_output import output_types
from primus.kernels.fused_loss import linear_cross_entropy

_CHUNK_ROWS = 256


def output_layer(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    """Yields two chunks of the fused loss at the run's width and vocabulary, if the run computes it in FP8.

    Each hidden state is a large multiple of a row of the weight. One token then has all the probability, and so FP8
    holds the logits' gradient exactly too.
    """
    if not (types := output_types(config)):
        return
    vocab, dtype = -(-config.model.vocab_size // config.parallelism.tp), getattr(torch, config.precision.dtype)
    weight = powers_of_two(torch.empty(vocab, config.model.dim, dtype=dtype, device=device))
    predicted, labels = torch.randint(vocab, (2, 2 * _CHUNK_ROWS), device=device)
    hidden = 64 * weight[predicted]

    def loss(hidden: torch.Tensor, **options: Any) -> torch.Tensor:
        return linear_cross_entropy(hidden, weight, labels, rows=_CHUNK_ROWS, **options).view(1, 1)

    in_fp8 = functools.partial(loss, fp8=types, compiled=config.train.compile)
    yield FastPath("the output layer", in_fp8, loss, [hidden], {"its weight": weight.requires_grad_()})
