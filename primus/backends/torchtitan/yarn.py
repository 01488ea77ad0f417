"""The rotary table of a Qwen3 under YaRN, which TorchTitan's Qwen3 lacks."""

import math

import torch
from torch import Tensor

from primus.config.schema.model import Model

_FAST, _SLOW = 32, 1
"""A pair of features that turns this often within the original length keeps its frequency, or is slowed in full."""


def yarn_table(model: Model, tokens: int) -> Tensor:
    """Returns each position's cosines and then its sines, as TorchTitan's table has them.

    Both are multiplied by YaRN's factor on attention, as in transformers, so no kernel needs to know of it.
    """
    size, base, factor = model.head_size, model.rope_theta, model.rope_scaling

    def pair_with(turns: int) -> float:
        return size / 2 * math.log(model.rope_original_len / (2 * math.pi * turns), base)

    first, last = max(math.floor(pair_with(_FAST)), 0), min(math.ceil(pair_with(_SLOW)), size - 1)
    slowed = ((torch.arange(size // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
    periods = base ** (torch.arange(0, size, 2) / size)
    frequencies = 1 / (factor * periods) * slowed + 1 / periods * (1 - slowed)
    angles = torch.outer(torch.arange(tokens).float(), frequencies).repeat(1, 2)
    return torch.cat([angles.cos(), angles.sin()], 1) * (1 + 0.1 * math.log(max(factor, 1)))
