"""What the diffusion backend can run, and the run in diffusers' own terms. Imports no torch."""

from typing import Any

from primus.config.schema import RunConfig
from primus.data.video.family import diffusion_family
from primus.errors import Refusal, one_of
from primus.families.diffusion import DiffusionFamily
from primus.plugins import family_of


def check(config: RunConfig) -> list[str]:
    model, precision, family = config.model, config.precision, family_of(config)
    if not isinstance(family, DiffusionFamily):
        raise Refusal(
            f"backend=diffusion has only diffusion models, and {model.name} is a {family.noun}. Leave backend out."
        )
    _check_layout(config, family)
    if precision.scaling == "mx":
        raise Refusal(f"backend=diffusion has no precision={precision.name}. Use fp8 or fp8_rowwise.")
    if precision.scaling and (model.dim % 16 or model.ffn_dim % 16):
        raise Refusal(f"precision={precision.name} needs model.dim and model.ffn_dim to be multiples of 16.")
    if name := next(iter(config.backend.overrides), None):
        raise Refusal(f"backend.overrides.{name} is not an option: backend=diffusion has none but Primus's own keys.")
    if "embeddings" in config.optimizer.undecayed:
        return [f"{model.name} has no embedding table, so `embeddings` in optimizer.no_decay has no effect."]
    return []


def _check_layout(config: RunConfig, family: DiffusionFamily) -> None:
    model, layout = config.model, config.parallelism
    for name in ("tp", "pp"):
        if getattr(layout, name) > 1:
            with_cp = ", with parallelism.cp" if family.has_ulysses else ""
            raise Refusal(f"backend=diffusion has no parallelism.{name}. Use parallelism=fsdp{with_cp}.")
    if layout.cp > 1 and not family.has_ulysses:
        raise Refusal(f"{model.name} cannot split a sample over ranks. Use parallelism.cp=1.")
    if model.n_heads % layout.cp:
        usable = [each for each in range(1, min(model.n_heads, 64) + 1) if model.n_heads % each == 0]
        raise Refusal(
            f"parallelism.cp={layout.cp} does not divide {model.name}'s {model.n_heads} heads, which Ulysses "
            f"splits among the ranks. Use {one_of(usable)}."
        )


def native_options(config: RunConfig) -> dict[str, Any]:
    family = diffusion_family(config)
    parts = {
        "transformer": family.transformer_config(config.model),
        "scheduler": family.scheduler_config(config),
        "pipeline": family.pipeline_options(config.model),
    }
    return {f"{part}.{name}": value for part, options in parts.items() for name, value in options.items()}
