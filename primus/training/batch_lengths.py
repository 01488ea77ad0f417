"""Lets `torch.compile` build a block once for each of the few lengths that a run's batches have."""

import torch

from primus.config.schema import RunConfig
from primus.data.chat.lengths import MAX_LENGTHS

_GRAPHS_PER_LENGTH = 8
"""torch's own limit, which has room for each kind of layer and checkpointing policy, in training and evaluation."""


def compile_for_each_length(config: RunConfig) -> None:
    """Makes each length of a run that batches by length take a graph of its own.

    torch would compile the first length that it sees, and then one graph for all others. The two round differently,
    and a resumed run starts at another length, so it would not repeat the run bit for bit.
    """
    if config.data.group_by_length:
        settings = torch._dynamo.config
        settings.automatic_dynamic_shapes = False
        settings.recompile_limit = max(settings.recompile_limit, MAX_LENGTHS * _GRAPHS_PER_LENGTH)
