"""Diffusion models, on diffusers."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from primus.backends.base import Backend
from primus.backends.diffusion import description
from primus.config.schema import RunConfig
from primus.costs.terms import Collective, Tensors, Work

if TYPE_CHECKING:
    from collections.abc import Iterator

    import torch

    from primus.data.rank_group import RankGroup
    from primus.kernels.attention_checks import Shapes
    from primus.kernels.checks import FastPath
    from primus.training.engine import Engine


class Diffusion(Backend):
    name = "diffusion"
    packages = ("diffusers", "peft", "torchao", "transformers")
    chooses_kernels = emulates_fp8 = shares_step = builds_optimizers = rejects_steps = True

    def check(self, config: RunConfig) -> list[str]:
        return description.check(config)

    def native_options(self, config: RunConfig) -> dict[str, Any]:
        return description.native_options(config)

    def tensors(self, config: RunConfig) -> Tensors:
        return description.tensors(config)

    def collectives(self, config: RunConfig) -> list[Collective]:
        return description.collectives(config)

    def work(self, config: RunConfig) -> Work:
        return description.work(config)

    def load(self, config: RunConfig) -> None:
        import_module("primus.backends.diffusion.patches")
        import_module("primus.backends.diffusion.engine")

    def encode(self, config: RunConfig, device: torch.device, ranks: RankGroup) -> None:
        self.load(config)
        from primus.backends.diffusion.engine import encode

        encode(config, device, ranks)

    def exporter(self, config: RunConfig) -> Any:
        self.load(config)
        return import_module("primus.backends.diffusion.export")

    def build(self, config: RunConfig, device: torch.device) -> Engine:
        self.load(config)
        from primus.backends.diffusion.engine import build

        return build(config, device)

    def fp8_layers(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        self.load(config)
        from primus.backends.diffusion.fast_paths import fp8_layers

        return fp8_layers(config, device)

    def compiled_blocks(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        self.load(config)
        from primus.backends.diffusion.fast_paths import compiled_blocks

        return compiled_blocks(config, device)

    def attention_shapes(self, config: RunConfig, device: torch.device) -> Shapes:
        self.load(config)
        from primus.backends.diffusion.attention_shapes import attention_shapes

        return attention_shapes(config, device)
