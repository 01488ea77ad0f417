"""What each kernel needs, and which kernels `auto` may choose from for a run. Imports no torch."""

import importlib.util

from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.plugins import backend_of, family_of

LIBRARIES = {"flash": "flash_attn", "aiter": "aiter", "turbo": "primus_turbo", "turbo_fp8": "primus_turbo"}
"""The Python package that each kernel from outside PyTorch needs."""
TURBO_FP8 = "primus_turbo.fp8"
"""The name of the TorchTitan converter that Primus registers for `kernels.fp8_linear=turbo`."""
FROZEN_CHUNK_ROWS = 512
"""The tokens in a chunk of the fused loss if the weight is frozen: enough for its GEMMs to be compute-bound."""
_ON_A_CPU = ("auto", "varlen", "sdpa", "sdpa_flash", "sdpa_math", "loop", "torchao")
_NEED_BF16 = ("torch", *LIBRARIES)
_MIN_CHUNK_LOGITS = 1 << 22


def chunk_rows(vocab: int, dim: int) -> int:
    """Returns the number of tokens in a chunk of the fused loss.

    A chunk's logits are at least as large as the weight. With smaller chunks, adding up the weight's gradient would
    take most of the time.
    """
    return max(dim, _MIN_CHUNK_LOGITS // vocab)


def is_installed(name: str) -> bool:
    return name not in LIBRARIES or importlib.util.find_spec(LIBRARIES[name]) is not None


def is_traceable(config: RunConfig, name: str) -> bool:
    """Returns whether a block with this attention kernel compiles without a graph break."""
    return name in ("auto", "varlen") if config.isolates_documents else name != "flex"


def is_sdpa(name: str) -> bool:
    """Returns whether an attention kernel is behind PyTorch's SDPA, which context parallelism can split.

    Models call SDPA themselves, so such a kernel needs no replacement of their attention.
    """
    return name == "auto" or name.startswith("sdpa")


def kinds_in_use(config: RunConfig) -> list[str]:
    """Returns the keys of `kernels` that choose a kernel for this run."""
    kinds = {
        "attention": True,
        "grouped_mm": config.model.n_moe_layers > 0,
        "fp8_linear": _has_float8(config) and backend_of(config).chooses_fp8_kernel,
    }
    return [kind for kind, is_used in kinds.items() if is_used]


def wants_torchao_experts(config: RunConfig) -> bool:
    """Returns whether the routed experts should compute with torchao's FP8 kernel.

    That kernel stands in for PyTorch's grouped GEMM. It lacks the FP8 type of gfx942.
    """
    return bool(config.precision.scaling) and config.precision.experts and config.hw.arch != "gfx942"


def fp8_expert_kernels(config: RunConfig) -> list[str]:
    """Returns the grouped GEMMs that would put the routed experts in FP8, in order of preference.

    `auto` takes the first that computes correctly, however slow it is: a timing never decides a run's precision.
    """
    if (
        config.kernels.grouped_mm != "auto"
        or backend_of(config).uses_model_classes
        or not (config.precision.scaling and config.precision.experts)
    ):
        return []
    names = ["turbo_fp8", "torch"] if wants_torchao_experts(config) else ["turbo_fp8"]
    return [name for name in names if _obstacle(config, "grouped_mm", name) is None]


def candidates(config: RunConfig, kind: str) -> list[str]:
    """Returns the kernels of one kind that the run may use: the one that the user named, or all that could work.

    PyTorch's usual kernel comes first. On a CPU it is the only candidate, so that a CPU run never depends on a timing.
    """
    if (chosen := getattr(config.kernels, kind)) != "auto":
        return [chosen]
    if kind == "attention" and config.isolates_documents:
        names = ["varlen", "sdpa"]
    elif kind == "attention":
        names = ["sdpa", "sdpa_flash", "sdpa_efficient", "flash", "aiter", "turbo"]
    elif kind == "fp8_linear":
        names = ["torchao", "turbo"]
    else:
        names = ["torch", "loop"] if wants_torchao_experts(config) else ["torch", "turbo", "loop"]
    usable = [name for name in names if _obstacle(config, kind, name) is None]
    return usable[:1] if config.on_cpu else usable


def chosen_kernel(config: RunConfig, kind: str) -> str:
    """Returns the kernel that the run computes with. Before kernel selection, `auto` gives the first candidate."""
    return candidates(config, kind)[0]


def check_kernels(config: RunConfig) -> None:
    """Refuses a named kernel that cannot work for the run, or that is not installed where the run would start."""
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
    """Returns the reason that the run cannot use the kernel, or None if it can."""
    uses_model_classes = backend_of(config).uses_model_classes
    splits_sequence = kind == "attention" and config.parallelism.cp > 1 and family_of(config).is_causal
    has_fp8_experts = _has_float8(config) and config.precision.experts
    obstacles = {
        "needs backend=torchtitan": kind == "grouped_mm" and name in LIBRARIES and uses_model_classes,
        "needs a GPU": config.on_cpu and name not in _ON_A_CPU,
        "needs an AMD GPU": name in ("aiter", "turbo", "turbo_fp8") and config.hw.vendor == "nvidia",
        "computes in BF16, and this run does not": name in _NEED_BF16 and config.precision.dtype != "bfloat16",
        "needs precision=fp8 or fp8_rowwise, with precision.experts": name == "turbo_fp8" and not has_fp8_experts,
        "cannot be split by parallelism.cp": splits_sequence and (name == "sdpa_math" or not is_sdpa(name)),
    }
    if kind == "attention" and name != "auto":
        for_packing = ("varlen", "sdpa", "flex") if uses_model_classes else ("varlen", "sdpa")
        obstacles["cannot keep packed conversations apart"] = config.isolates_documents and name not in for_packing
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
    torchao_options = ("model.converters", "quantize.linear.float8.")
    override = next((key for key in config.backend.overrides if key.startswith(torchao_options)), None)
    return {
        "needs backend=torchtitan": not backend_of(config).chooses_fp8_kernel,
        "takes no weights split by parallelism.tp": layout.tp > 1,
        "needs precision.all_gather=false, since only torchao's weights can be gathered in FP8": gathers_fp8,
        f"would ignore backend.overrides.{override}": override is not None,
    }
