"""Language models, on Megatron Core."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from primus.backends.base import Backend
from primus.backends.megatron import checks, costs, memory, native_keys, settings, transformer_engine
from primus.config.schema import Config, RunConfig
from primus.costs.terms import Collective, Tensors, Work

if TYPE_CHECKING:
    from collections.abc import Iterator

    import torch

    from primus.kernels.checks import FastPath
    from primus.training.engine import Engine


class Megatron(Backend):
    name = "megatron"
    packages = ("megatron-core",)
    computes_own_loss = uses_transformer_engine = True
    builds_own_models = builds_optimizers = True
    full_size_options = (
        *transformer_engine.OPTIONS,
        *("average_in_collective", "micro_batch_size", "moe_deepep_", "moe_flex_", "moe_hybridep_"),
        *("moe_shared_expert_overlap", "moe_token_dispatcher_type"),
    )
    unplanned_options = (
        *(
            "activation_func_fp8_input_store",
            "attention_backend",
            "cpu_offloading",
            "disable_parameter_transpose_cache",
        ),
        *("grad_reduce_in_fp32", "moe_expert_capacity_factor", "moe_token_dispatcher_type", "recompute_modules"),
    )

    def check(self, config: RunConfig) -> list[str]:
        return checks.check(config)

    def native_options(self, config: RunConfig) -> dict[str, Any]:
        return settings.native_options(config)

    def native_key_hint(self, key: str) -> str | None:
        return native_keys.hint(key)

    def batch_unit(self, config: Config) -> int:
        return checks.batch_unit(config)

    def tensors(self, config: RunConfig) -> Tensors:
        return memory.tensors(config)

    def collectives(self, config: RunConfig) -> list[Collective]:
        return costs.collectives(config)

    def work(self, config: RunConfig) -> Work:
        return costs.work(config)

    def load(self, config: RunConfig) -> None:
        from primus.backends.megatron import patches

        patches.apply(config)
        import_module("primus.backends.megatron.engine")

    def build(self, config: RunConfig, device: torch.device) -> Engine:
        self.load(config)
        from primus.backends.megatron.engine import MegatronEngine

        return MegatronEngine(config, device)

    def fp8_layers(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        self.load(config)
        from primus.backends.megatron.fast_paths import fp8_layers

        return fp8_layers(config, device)

    def compiled_blocks(self, config: RunConfig, device: torch.device) -> Iterator[FastPath]:
        self.load(config)
        from primus.backends.megatron.fast_paths import compiled_blocks

        return compiled_blocks(config, device)
