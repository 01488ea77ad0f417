"""What each implementation needs, and which of them `auto` may try for a run. Imports no torch."""

import importlib.util

from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.plugins import family_of

LIBRARIES = {"flash": "flash_attn", "aiter": "aiter", "turbo": "primus_turbo", "turbo_fp8": "primus_turbo"}
TURBO_FP8 = "primus_turbo.fp8"
"""Primus's own TorchTitan converter, for `kernels.fp8_linear=turbo`."""
FROZEN_CHUNK_ROWS = 512
"""The fused loss's chunk where the weight takes no gradient: enough for its GEMMs to be bound by arithmetic."""
_ON_A_CPU = ("auto", "varlen", "sdpa", "sdpa_flash", "sdpa_math", "loop", "torchao")
_NEED_BF16 = ("torch", *LIBRARIES)
_MIN_CHUNK_LOGITS = 1 << 22


def chunk_rows(vocab: int, dim: int) -> int:
    """The fused loss's chunk is as large as the weight: any smaller, and adding up its gradient dominates."""
    return max(dim, _MIN_CHUNK_LOGITS // vocab)


def is_installed(name: str) -> bool:
    return name not in LIBRARIES or importlib.util.find_spec(LIBRARIES[name]) is not None


def is_traceable(config: RunConfig, name: str) -> bool:
    """Whether a compiled block has no graph break at this attention kernel."""
    return name in ("auto", "varlen") if config.isolates_documents else name != "flex"


def is_pytorchs(name: str) -> bool:
    """Whether this attention kernel is behind PyTorch's SDPA, which models call and context parallelism splits."""
    return name == "auto" or name.startswith("sdpa")


def kinds_in_use(config: RunConfig) -> list[str]:
    kinds = {
        "attention": True,
        "grouped_mm": config.model.n_moe_layers > 0,
        "fp8_linear": _has_float8(config) and config.backend.name == "torchtitan",
    }
    return [kind for kind, is_used in kinds.items() if is_used]


def wants_fp8_experts(config: RunConfig) -> bool:
    """torchao's kernel, which stands in for PyTorch's grouped one, lacks gfx942's kind of FP8."""
    return bool(config.precision.scaling) and config.precision.experts and config.hw.arch != "gfx942"


def fp8_expert_kernels(config: RunConfig) -> list[str]:
    """In order of preference. `auto` takes the first that passes its trial: no timing decides a run's precision."""
    if (
        config.kernels.grouped_mm != "auto"
        or config.backend.name == "transformers"
        or not (config.precision.scaling and config.precision.experts)
    ):
        return []
    names = ["turbo_fp8", "torch"] if wants_fp8_experts(config) else ["turbo_fp8"]
    return [name for name in names if _obstacle(config, "grouped_mm", name) is None]


def candidates(config: RunConfig, kind: str) -> list[str]:
    """PyTorch's usual one comes first, and on a CPU there is no other: a CPU run never depends on a timing."""
    if (chosen := getattr(config.kernels, kind)) != "auto":
        return [chosen]
    if kind == "attention" and config.isolates_documents:
        names = ["varlen", "sdpa"]
    elif kind == "attention":
        names = ["sdpa", "sdpa_flash", "sdpa_efficient", "flash", "aiter", "turbo"]
    elif kind == "fp8_linear":
        names = ["torchao", "turbo"]
    else:
        names = ["torch", "loop"] if wants_fp8_experts(config) else ["torch", "turbo", "loop"]
    usable = [name for name in names if _obstacle(config, kind, name) is None]
    return usable[:1] if config.on_cpu else usable


def check_kernels(config: RunConfig) -> None:
    starts_here = config.uses_this_python and config.starts_ranks
    for kind in dict.fromkeys([*kinds_in_use(config), "fp8_linear"]):
        name = getattr(config.kernels, kind)
        if obstacle := _obstacle(config, kind, name):
            raise Refusal(f"kernels.{kind}={name} {obstacle}. Use kernels.{kind}=auto.")
        if starts_here and not is_installed(name):
            raise Refusal(
                f"kernels.{kind}={name} needs {LIBRARIES[name]}, which is not installed. Install it, or use auto."
            )


def _has_float8(config: RunConfig) -> bool:
    return config.precision.scaling in ("tensorwise", "rowwise")


def _obstacle(config: RunConfig, kind: str, name: str) -> str | None:
    splits_sequence = kind == "attention" and config.parallelism.cp > 1 and family_of(config).modality == "language"
    has_fp8_experts = _has_float8(config) and config.precision.experts
    obstacles = {
        "needs backend=torchtitan": kind == "grouped_mm"
        and name in LIBRARIES
        and config.backend.name == "transformers",
        "needs a GPU": config.on_cpu and name not in _ON_A_CPU,
        "needs an AMD GPU": name in ("aiter", "turbo", "turbo_fp8") and config.hw.vendor == "nvidia",
        "computes in BF16, and this run does not": name in _NEED_BF16 and config.precision.dtype != "bfloat16",
        "needs precision=fp8 or fp8_rowwise, with precision.experts": name == "turbo_fp8" and not has_fp8_experts,
        "cannot be split by parallelism.cp": splits_sequence and (name == "sdpa_math" or not is_pytorchs(name)),
    }
    if kind == "attention" and name != "auto":
        apart = ("varlen", "sdpa", "flex") if config.backend.name == "transformers" else ("varlen", "sdpa")
        obstacles["cannot keep packed conversations apart"] = config.isolates_documents and name not in apart
        obstacles["is for packed conversations"] = name == "varlen" and not config.isolates_documents
        obstacles["needs BF16 on a GPU"] = (
            name == "varlen" and not config.on_cpu and config.precision.dtype != "bfloat16"
        )
    if kind == "fp8_linear" and name != "auto":
        obstacles["needs precision=fp8 or fp8_rowwise"] = not _has_float8(config)
    if (kind, name) == ("fp8_linear", "turbo"):
        obstacles |= _turbo_linear_obstacles(config)
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _turbo_linear_obstacles(config: RunConfig) -> dict[str, bool]:
    layout, precision = config.parallelism, config.precision
    gathers_fp8 = precision.scaling == "tensorwise" and precision.all_gather and layout.dp_shard * layout.cp > 1
    torchaos = ("model.converters", "quantize.linear.float8.")
    override = next((key for key in config.backend.overrides if key.startswith(torchaos)), None)
    return {
        "needs backend=torchtitan": config.backend.name != "torchtitan",
        "takes no weights split by parallelism.tp": layout.tp > 1,
        "needs precision.all_gather=false, since only torchao's weights can be gathered in FP8": gathers_fp8,
        f"would ignore backend.overrides.{override}": override is not None,
    }
