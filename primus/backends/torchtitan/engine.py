"""The backend's entry points. They import TorchTitan only once it is known which device it is for."""

from collections.abc import Iterator, Mapping

import torch

from primus.backends import Engine
from primus.backends.torchtitan import patches
from primus.config.schema import RunConfig
from primus.kernels.trials import FastPath


def build(config: RunConfig, device: torch.device) -> Engine:
    _import_torchtitan(config)
    from primus.backends.torchtitan.trainer import PipelineEngine, TitanEngine

    return (PipelineEngine if config.parallelism.pp > 1 else TitanEngine)(config, device)


def fp8_layers(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    _import_torchtitan(config)
    from primus.backends.torchtitan import trial_blocks

    return trial_blocks.fp8_layers(config, device)


def compiled_blocks(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    _import_torchtitan(config)
    from primus.backends.torchtitan import trial_blocks

    return trial_blocks.compiled_blocks(config, device)


def to_hugging_face(config: RunConfig, weights: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    patches.import_torchtitan()
    from primus.backends.torchtitan import models

    return models.to_hugging_face(config, weights)


def _import_torchtitan(config: RunConfig) -> None:
    patches.skip_datasets()
    if config.on_cpu:
        patches.import_torchtitan()
