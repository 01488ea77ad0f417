"""Any causal language model, through the classes of `transformers`, under FSDP2."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from primus.backends.base import Backend
from primus.backends.transformers import costs, description, packable
from primus.config.schema import Config, RunConfig
from primus.costs.terms import Collective, Tensors, Work

if TYPE_CHECKING:
    from collections.abc import Iterator

    import torch

    from primus.kernels.attention_benchmark import Shapes
    from primus.kernels.checks import FastPath
    from primus.training.engine import Engine
    from primus.training.export.base import Exporter


class Transformers(Backend):
    name = "transformers"
    packages = ("transformers", "torchao")
    chooses_kernels = emulates_fp8 = shares_step = fine_tunes = builds_optimizers = True
    uses_model_classes = delays_scales = takes_any_length = True

    def check(self, config: RunConfig) -> list[str]:
        return description.check(config)

    def native_options(self, config: RunConfig) -> dict[str, Any]:
        return description.native_options(config)

    def why_not_kept_apart(self, config: Config) -> str | None:
        return packable.why_not_kept_apart(config.model)

    def tensors(self, config: RunConfig) -> Tensors:
        return costs.tensors(config)

    def collectives(self, config: RunConfig) -> list[Collective]:
        return costs.collectives(config)

    def work(self, config: RunConfig) -> Work:
        return costs.work(config)

    def load(self, config: RunConfig) -> None:
        import_module("primus.backends.transformers.engine")

    def exporter(self, config: RunConfig) -> Exporter:
        from primus.backends.transformers.export import TransformersExporter

        return TransformersExporter(config)

    def build(self, config: RunConfig, device: torch.device) -> Engine:
        from primus.backends.transformers.engine import TransformersEngine

        return TransformersEngine(config, device)

    def fp8_layers(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        from primus.backends.transformers.fast_paths import fp8_layers

        return fp8_layers(config, device)

    def compiled_blocks(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        from primus.backends.transformers.fast_paths import compiled_blocks

        return compiled_blocks(config, device)

    def attention_shapes(self, config: RunConfig, device: torch.device) -> Shapes:
        from primus.backends.transformers.attention_shapes import attention_shapes

        return attention_shapes(config, device)
