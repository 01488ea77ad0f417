"""Diffusion models, on diffusers. What belongs to one family stands behind its `adapter.Adapter`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from primus.backends.base import Backend
from primus.backends.diffusion import costs, description, memory
from primus.config.schema import RunConfig
from primus.costs.terms import Collective, Tensors, Work

if TYPE_CHECKING:
    from collections.abc import Iterator

    import torch

    from primus.backends.diffusion.adapter import Adapter
    from primus.data.rank_group import RankGroup
    from primus.kernels.attention_benchmark import Shapes
    from primus.kernels.checks import FastPath
    from primus.training.engine import Engine
    from primus.training.export.base import Exporter


class Diffusion(Backend):
    name = "diffusion"
    packages = ("diffusers", "peft", "torchao", "transformers")
    chooses_kernels = emulates_fp8 = shares_step = builds_optimizers = True

    def check(self, config: RunConfig) -> list[str]:
        return description.check(config)

    def native_options(self, config: RunConfig) -> dict[str, Any]:
        return description.native_options(config)

    def tensors(self, config: RunConfig) -> Tensors:
        return memory.tensors(config)

    def collectives(self, config: RunConfig) -> list[Collective]:
        return costs.collectives(config)

    def work(self, config: RunConfig) -> Work:
        return costs.work(config)

    def load(self, config: RunConfig) -> None:
        self._adapter(config)

    def encode(self, config: RunConfig, device: torch.device, ranks: RankGroup) -> None:
        from primus.backends.diffusion.encoding import encode

        if config.needs_encoders:
            encode(self._adapter(config), device, ranks)

    def exporter(self, config: RunConfig) -> Exporter:
        from primus.backends.diffusion.export import DiffusionExporter

        return DiffusionExporter(self._adapter(config))

    def build(self, config: RunConfig, device: torch.device) -> Engine:
        from primus.backends.diffusion.engine import DiffusionEngine

        return DiffusionEngine(self._adapter(config), device)

    def fp8_layers(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        from primus.backends.diffusion.fast_paths import fp8_layers

        return fp8_layers(self._adapter(config), device)

    def compiled_blocks(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        from primus.backends.diffusion.fast_paths import compiled_blocks

        return compiled_blocks(self._adapter(config), device)

    def attention_shapes(self, config: RunConfig, device: torch.device) -> Shapes:
        return self._adapter(config).attention_shapes()

    def _adapter(self, config: RunConfig) -> Adapter:
        """Imports the engine and the run's adapter, and with the adapter diffusers."""
        import_module("primus.backends.diffusion.patches")
        import_module("primus.backends.diffusion.engine")
        from primus.backends.diffusion.adapter import adapter_for

        return adapter_for(config)
