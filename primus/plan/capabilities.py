"""Refuses a run that asks its backend for something that it does not do."""

from primus.backends.checks import optimizer_choices
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.kernels.deepep_limits import NATIVE_OPTION
from primus.plugins import backend_of, family_of, source_of

_CHANGE_WEIGHTS = (
    *("model.converters", "quantize."),
    *("training.dtype", "training.enable_cpu_offload", "training.mixed_precision_param"),
)
"""TorchTitan's options that convert, cast or move the weights."""


def unplanned_options(config: Config) -> list[str]:
    """Returns the run's native options that change its memory in ways that the planner does not follow."""
    return [name for name in config.backend.overrides if name.startswith(backend_of(config).unplanned_options)]


def check_fine_tuning(config: RunConfig) -> None:
    """Refuses packed documents, a LoRA or generating text, where a language model's backend or layout lacks it."""
    if not family_of(config).reads_tokens:
        return
    packed, unpacked = "documents", "leave out data.isolate_documents"
    if source_of(config).packs:
        packed, unpacked = "packed conversations", "data.pack=false, which gives each conversation a sample of its own"
    uses = {
        f"keep {packed} apart": (config.isolates_documents, (), unpacked),
        "train a LoRA": (config.lora.rank, ("tp", "pp"), "leave out lora.rank"),
        "generate text": (config.generates, ("tp", "pp"), "generate from a checkpoint with task=generate"),
    }
    for what, (is_used, degrees, instead) in uses.items():
        other = "" if config.task == "generate" else f", or {instead}"
        if is_used and not backend_of(config).fine_tunes:
            raise Refusal(f"backend={config.backend.name} cannot {what}. Use backend=torchtitan{other}.")
        if is_used and (split := [name for name in degrees if getattr(config.parallelism, name) > 1]):
            raise Refusal(f"Primus cannot {what} under parallelism.{split[0]}. Use parallelism=fsdp{other}.")
    if config.lora.rank:
        _check_frozen_layers(config)


def _check_frozen_layers(config: RunConfig) -> None:
    """Refuses the settings that the frozen layers of a language model's LoRA would ignore."""
    precision, kernels = config.precision, config.kernels
    if precision.scaling == "mx" or precision.delayed:
        raise Refusal(
            f"A language model's LoRA has no {'delayed scales' if precision.delayed else 'MX formats'}. "
            "Use precision=fp8 or fp8_rowwise, which quantise its frozen weights once, or precision=bf16."
        )
    if config.backend.overrides.get(NATIVE_OPTION) == "deepep":
        raise Refusal(f"A LoRA's tokens travel by all-to-all. Leave out backend.overrides.{NATIVE_OPTION}.")
    if not precision.scaling:
        return
    ignored = {
        f"kernels.fp8_linear={kernels.fp8_linear}": kernels.fp8_linear != "auto",
        "kernels.grouped_mm=turbo_fp8": kernels.grouped_mm == "turbo_fp8",
        **{f"backend.overrides.{name}": name.startswith(_CHANGE_WEIGHTS) for name in config.backend.overrides},
    }
    if setting := next(filter(ignored.get, ignored), None):
        raise Refusal(f"A LoRA quantises its frozen weights itself, so it cannot take {setting}. Leave that out.")


def check_update(config: RunConfig) -> None:
    """Refuses the optimizer's keys that the backend would ignore."""
    backend, name = backend_of(config), config.backend.name
    if not backend.builds_optimizers and (choices := optimizer_choices(config)):
        key, value = next(iter(choices.items()))
        raise Refusal(f"backend={name} builds its own optimizer, and would ignore {key}={value}. Leave it out.")
