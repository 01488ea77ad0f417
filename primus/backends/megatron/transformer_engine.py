"""Decides whether a run uses Transformer Engine, and refuses what needs it where it is missing. Imports no torch."""

import importlib.util
import os
from collections.abc import Mapping

from primus.config.schema import RunConfig
from primus.errors import Refusal, RunFailure
from primus.hardware.detect import local_gpus
from primus.plugins import task_of

OPTIONS = (
    *("activation_func_fp8_input_store", "apply_rope_fusion", "attention_backend", "cpu_offloading"),
    *("cross_entropy_fusion_impl", "disable_parameter_transpose_cache", "first_last_layers_bf16", "fp8"),
    *("fused_single_qkv_rope", "gradient_accumulation_fusion", "moe_permute_fusion", "moe_router_fusion"),
    *("moe_router_padding_", "num_layers_at_", "tp_only_amax_red", "transformer_impl", "use_te_activation_func"),
)
"""The prefixes of the native options that need Transformer Engine."""
_OFF = (False, None, "local", "native", "auto")
_ATTENTION_SWITCHES = {name: f"NVTE_{name.upper()}_ATTN" for name in ("flash", "fused", "unfused")}


def is_wanted(config: RunConfig) -> bool:
    return not config.on_cpu and config.backend.overrides.get("transformer_impl") != "local"


def is_installed() -> bool:
    return importlib.util.find_spec("transformer_engine") is not None


def is_expected(config: RunConfig) -> bool:
    """Returns whether the plan should assume Transformer Engine.

    A job that runs elsewhere is taken to find it there, as it does in AMD's image.
    """
    return is_wanted(config) and (not _runs_in_this_python(config) or is_installed())


def _runs_in_this_python(config: RunConfig) -> bool:
    return config.uses_this_python and bool(local_gpus())


def attention_backend(config: RunConfig) -> str:
    """Returns the attention backend that the run asks Transformer Engine for."""
    return config.backend.overrides.get("attention_backend", "flash" if config.kernels.attention == "flash" else "auto")


def attention_variables(backend: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that select one attention backend, and refuses a backend that the environment turns off.

    `auto` needs no variables: it chooses among the backends that the environment leaves on.
    """
    if backend == "auto":
        return {}
    if environment.get(switch := _ATTENTION_SWITCHES.get(backend, "")) == "0":
        raise Refusal(
            f"{switch}=0, in the image or the shell, turns off the {backend} attention that this run asks for. "
            f"Use kernels.attention=auto with no attention_backend, or add +env.{switch}=1."
        )
    return {name: str(int(kind == backend)) for kind, name in _ATTENTION_SWITCHES.items()}


def needed_by(config: RunConfig) -> str | None:
    """Returns the first of the run's settings that needs Transformer Engine, or None if none does."""
    if config.precision.scaling:
        return f"precision={config.precision.name}"
    if config.kernels.attention == "flash":
        return "kernels.attention=flash"
    asked = (name for name, value in config.backend.overrides.items() if name.startswith(OPTIONS) and value not in _OFF)
    return next((f"backend.overrides.{name}" for name in asked), None)


def check(config: RunConfig) -> list[str]:
    """Refuses a run that needs Transformer Engine and will lack it.

    Where this machine cannot tell, it returns a note instead. The ranks check again.
    """
    if (setting := needed_by(config)) is None:
        return []
    if config.on_cpu:
        raise Refusal(_why_not(setting, "that runs on GPUs only"))
    if not is_wanted(config):
        raise Refusal(_why_not(setting, "backend.overrides.transformer_impl=local turns that off"))
    attention_variables(attention_backend(config), os.environ | config.env)
    starts_now = config.starts_ranks and task_of(config).trains
    in_this_python = _runs_in_this_python(config)
    if in_this_python and is_installed():
        return []
    if in_this_python and starts_now:
        raise Refusal(_why_not(setting, "it is not installed"))
    return [f"{setting} needs Transformer Engine where the job runs, as in AMD's image. Without it the job fails."]


def choose(config: RunConfig, *, installed: bool) -> tuple[bool, list[str]]:
    """Returns whether this rank uses Transformer Engine, and notes. It fails a run that needs it and lacks it."""
    if installed or not is_wanted(config):
        return is_wanted(config), []
    if setting := needed_by(config):
        raise RunFailure(_why_not(setting, "it does not import where the job runs"))
    return False, ["Transformer Engine is not installed, so Megatron uses its local layers, which are slower."]


def _why_not(setting: str, reason: str) -> str:
    return (
        f"With backend=megatron, {setting} needs Transformer Engine, and {reason}. "
        "Run on GPUs with it installed, as in AMD's image; leave the setting out; or use backend=torchtitan."
    )
