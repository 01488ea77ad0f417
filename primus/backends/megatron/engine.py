"""The backend's entry points. They import Megatron only once it is known which device it is for."""

from collections.abc import Iterator, Mapping

import torch

from primus.backends.megatron import cpu
from primus.backends.protocol import Engine
from primus.config.schema import RunConfig


def build(config: RunConfig, device: torch.device) -> Engine:
    if config.on_cpu:
        cpu.import_megatron()
    from primus.backends.megatron.trainer import MegatronEngine

    return MegatronEngine(config, device)


def to_hugging_face(config: RunConfig, weights: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """A checkpoint already has the names and shapes of `transformers`."""
    return iter(weights.items())
