"""What the diffusion backend can run, and a run in diffusers' own terms. Imports no torch."""

from typing import Any

from primus.backends.diffusion.costs import collectives as collectives
from primus.backends.diffusion.costs import tensors as tensors
from primus.backends.diffusion.costs import work as work
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal, one_of
from primus.weights.pipeline import pipeline_options, scheduler_config, transformer_config

PACKAGES = ("diffusers", "peft", "torchao", "transformers")
FULL_SIZE_OPTIONS = UNPLANNED_OPTIONS = ()
CHOOSES_KERNELS = EMULATES_FP8 = True


def check(config: RunConfig) -> list[str]:
    model, layout, precision = config.model, config.parallelism, config.precision
    if model.architecture != "wan":
        raise Refusal(
            f"backend=diffusion has only Wan models, and {model.name} is a language model. Leave backend out."
        )
    for name in ("tp", "pp"):
        if getattr(layout, name) > 1:
            raise Refusal(f"backend=diffusion has no parallelism.{name}. Use parallelism=fsdp, with parallelism.cp.")
    if model.n_heads % layout.cp:
        usable = [each for each in range(1, min(model.n_heads, 64) + 1) if model.n_heads % each == 0]
        raise Refusal(
            f"parallelism.cp={layout.cp} does not divide {model.name}'s {model.n_heads} heads, which Ulysses "
            f"shares out. Use {one_of(usable)}."
        )
    if precision.scaling == "mx":
        raise Refusal(f"backend=diffusion has no precision={precision.name}. Use fp8 or fp8_rowwise.")
    if precision.scaling and (model.dim % 16 or model.ffn_dim % 16):
        raise Refusal(f"precision={precision.name} needs model.dim and model.ffn_dim to be multiples of 16.")
    for name in config.backend.overrides:
        raise Refusal(f"backend.overrides.{name} is not an option: backend=diffusion has none but Primus's own keys.")
    return []


def batch_unit(config: Config) -> int:
    return 1


def native_options(config: RunConfig) -> dict[str, Any]:
    parts = {
        "transformer": transformer_config(config.model),
        "scheduler": scheduler_config(config),
        "pipeline": pipeline_options(config.model),
    }
    return {f"{part}.{name}": value for part, options in parts.items() for name, value in options.items()}
