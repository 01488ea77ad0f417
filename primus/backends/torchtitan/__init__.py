"""Language models, on TorchTitan."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from primus.backends.base import Backend
from primus.backends.torchtitan import checks, costs, memory, native_keys, native_options
from primus.config.schema import Config, RunConfig
from primus.costs.terms import Collective, Tensors, Work

if TYPE_CHECKING:
    from collections.abc import Iterator

    import torch

    from primus.kernels.checks import FastPath
    from primus.training.engine import Engine
    from primus.training.export.base import Exporter

_SPLIT_THE_MODEL = (
    *("parallelism.expert_tensor_parallel_degree", "parallelism.module_fqns_per_model_part"),
    *(f"parallelism.pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last")),
    "parallelism.pipeline_parallel_layers_per_stage",
)


class TorchTitan(Backend):
    name = "torchtitan"
    packages = ("torchtitan", "torchao")
    full_size_options = (
        *(*_SPLIT_THE_MODEL, "compile.", "training.enable_cpu_offload", "parallelism.context_parallel_"),
        *("parallelism.enable_async_tensor_parallel", "parallelism.expert_parallel_comm_backend"),
        *("parallelism.pipeline_parallel_microbatch_size", "parallelism.pipeline_parallel_schedule_csv"),
    )
    unplanned_options = (
        *(f"activation_checkpoint.{name}" for name in ("memory_budget", "mode", "per_op_", "selective_ac_option")),
        *(*_SPLIT_THE_MODEL, "compile.", "model.converters", "parallelism.disable_loss_parallel"),
        *("training.dtype", "training.enable_cpu_offload", "training.mixed_precision_param"),
    )
    chooses_kernels = emulates_fp8 = shares_step = fine_tunes = builds_optimizers = True
    chooses_fp8_kernel = builds_own_models = delays_scales = True

    def check(self, config: RunConfig) -> list[str]:
        return checks.check(config)

    def native_options(self, config: RunConfig) -> dict[str, Any]:
        return native_options.native_options(config)

    def native_key_hint(self, key: str) -> str | None:
        return native_keys.hint(key)

    def batch_unit(self, config: Config) -> int:
        return checks.batch_unit(config)

    def why_not_fused(self, config: RunConfig) -> str | None:
        return checks.why_not_fused(config)

    def tensors(self, config: RunConfig) -> Tensors:
        return memory.tensors(config)

    def collectives(self, config: RunConfig) -> list[Collective]:
        return costs.collectives(config)

    def work(self, config: RunConfig) -> Work:
        return costs.work(config)

    def load(self, config: RunConfig) -> None:
        from primus.backends.torchtitan import patches

        patches.apply(config)
        import_module("primus.backends.torchtitan.pipeline")  # and through it all the others

    def exporter(self, config: RunConfig) -> Exporter:
        self.load(config)
        from primus.backends.torchtitan.export import TitanExporter

        return TitanExporter(config)

    def build(self, config: RunConfig, device: torch.device) -> Engine:
        self.load(config)
        from primus.backends.torchtitan.engine import TitanEngine
        from primus.backends.torchtitan.pipeline import PipelineEngine

        return (PipelineEngine if config.parallelism.pp > 1 else TitanEngine)(config, device)

    def fp8_layers(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        self.load(config)
        from primus.backends.torchtitan.fast_paths import fp8_layers

        return fp8_layers(config, device)

    def compiled_blocks(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        self.load(config)
        from primus.backends.torchtitan.fast_paths import compiled_blocks

        return compiled_blocks(config, device)
