"""The backend's entry points. They import Megatron only once it is known which device it is for."""

from collections.abc import Iterator, Mapping

import torch

from primus.backends import Engine
from primus.backends.megatron.patches import import_megatron
from primus.config.schema import RunConfig
from primus.kernels.trials import FastPath


def build(config: RunConfig, device: torch.device) -> Engine:
    import_megatron(config)
    from primus.backends.megatron.trainer import MegatronEngine

    return MegatronEngine(config, device)


def fp8_layers(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    import_megatron(config)
    from primus.backends.megatron import trial_blocks

    return trial_blocks.fp8_layers(config, device)


def compiled_blocks(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    import_megatron(config)
    from primus.backends.megatron import trial_blocks

    return trial_blocks.compiled_blocks(config, device)


def to_hugging_face(config: RunConfig, weights: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """A checkpoint already has the names and shapes of `transformers`."""
    return iter(weights.items())
