"""What each kernel needs, and which kernels `auto` may choose from for a run. Imports no torch."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.families.network import network_of
from primus.kernels import collectives
from primus.kernels.context_parallel import uses_ring
from primus.kernels.deepep_limits import chooses_dispatch, dispatch_obstacles
from primus.kernels.recurrent.shapes import PLAIN, recurrent_names, recurrent_obstacles, scan_of
from primus.plugins import backend_of
from primus.weights.routed_experts import why_experts_keep_their_code

LIBRARIES = {
    "flash": "flash_attn",
    "aiter": "aiter",
    "turbo": "primus_turbo",
    "turbo_fp8": "primus_turbo",
    "deepep": "primus_turbo",
    "triton": "triton",
    "fla": "fla",
    "mamba": "mamba_ssm",
}
"""The Python package that each kernel from outside PyTorch needs."""
TURBO_FP8 = "primus_turbo.fp8"
"""The name of the TorchTitan converter that Primus registers for `kernels.fp8_linear=turbo`."""
GENERAL_ATTENTION = ["flex", "blockwise"]
"""The kernels that take every layer of a transformers model. They are slower, so `auto` tries them only at need."""
FROZEN_CHUNK_ROWS = 512
"""The tokens in a chunk of the fused loss if the weight is frozen: enough for its GEMMs to be compute-bound."""
_ON_A_CPU = (
    "varlen",
    "sdpa",
    "sdpa_flash",
    "sdpa_math",
    "blockwise",
    "loop",
    "torchao",
    "inductor",
    "all_to_all",
    "fsdp",
    "direct",
)
_NEED_AMD = ("aiter", "turbo", "turbo_fp8", "deepep")
_NEED_BF16 = ("fla", "mamba", "torch", "flash", "aiter", "turbo", "turbo_fp8", "deepep")
_MIN_CHUNK_LOGITS = 1 << 22

Obstacles = dict[str, bool]
"""Whether each reason against a kernel holds. A reason continues the sentence "kernels.KIND=NAME ..."."""


@dataclass(frozen=True)
class Kind:
    """A key of `kernels` that chooses among the implementations of one operation. `KINDS` lists them."""

    is_used: Callable[[RunConfig], bool]
    names: Callable[[RunConfig], list[str]]
    """Gives the kernels that `auto` tries, with the usual one first."""
    obstacles: Callable[[RunConfig, str], Obstacles]
    """Gives the reasons against a kernel that are particular to this kind. It is never asked about `auto`."""
    usual: str | None = None
    """The kernel that a run has unless another is shown to be right and faster. If a kind has one, naming any of
    its kernels in a run that has no use for it is refused, so `obstacles` must cover such runs."""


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
    if config.isolates_documents:
        return name != "sdpa"
    return name != "flex" or backend_of(config).uses_model_classes


def is_sdpa(name: str) -> bool:
    """Returns whether an attention kernel is behind PyTorch's SDPA, which ring attention can split.

    Models call SDPA themselves, so such a kernel needs no replacement of their attention.
    """
    return name == "auto" or name.startswith("sdpa")


def kinds_in_use(config: RunConfig) -> list[str]:
    """Returns the keys of `kernels` that choose a kernel for this run."""
    return [key for key, kind in KINDS.items() if kind.is_used(config)]


def wants_torchao_experts(config: RunConfig) -> bool:
    """Returns whether the routed experts should compute with torchao's FP8 kernel.

    That kernel stands in for PyTorch's grouped GEMM. It lacks the FP8 type of gfx942.
    """
    has_kernel = config.hw.arch != "gfx942" and not backend_of(config).uses_model_classes
    return _wants_fp8_experts(config) and has_kernel and config.kernels.dispatch != "deepep"


def fp8_expert_kernels(config: RunConfig) -> list[str]:
    """Returns the grouped GEMMs that would put the routed experts in FP8, in order of preference.

    `auto` takes the first that computes correctly, however slow it is: a timing never decides a run's precision.
    """
    if config.kernels.grouped_mm != "auto" or not _wants_fp8_experts(config):
        return []
    names = ["turbo_fp8", "torch"] if wants_torchao_experts(config) else ["turbo_fp8"]
    return [name for name in names if _obstacle(config, "grouped_mm", name) is None]


def wants_fused_block(config: RunConfig) -> bool:
    """Returns whether the run's blocks may compute with the fused operators, which work best on fused projections."""
    if config.precision.delayed or config.kernels.fused == "triton":
        return True
    is_open = config.kernels.fused == config.kernels.fp8_linear == "auto"
    return is_open and config.train.compile and _obstacle(config, "fused", "triton") is None


def candidates(config: RunConfig, kind: str) -> list[str]:
    """Returns the kernels of one kind that the run may use: the one that the user named, or all that could work.

    PyTorch's usual kernel comes first. On a CPU it is the only candidate, so that a CPU run never depends on a timing.
    """
    if (chosen := getattr(config.kernels, kind)) != "auto":
        return [chosen]
    usable = [name for name in KINDS[kind].names(config) if _obstacle(config, kind, name) is None]
    return usable[:1] if config.on_cpu else usable


def reserve_attention(config: RunConfig) -> list[str]:
    """Returns the attention kernels that `auto` goes on to if none of its candidates passes the check."""
    if config.kernels.attention != "auto" or not backend_of(config).uses_model_classes:
        return []
    return [name for name in GENERAL_ATTENTION if _obstacle(config, "attention", name) is None]


def chosen_kernel(config: RunConfig, kind: str) -> str:
    """Returns the kernel that the run computes with. Before kernel selection, `auto` gives the first candidate."""
    return next(iter(candidates(config, kind)), KINDS[kind].usual or "auto")


def check_kernels(config: RunConfig) -> None:
    """Refuses a named kernel that cannot work for the run, or that is not installed where the run would start."""
    starts_here = config.uses_this_python and config.starts_ranks
    for kind in (key for key, each in KINDS.items() if each.usual or each.is_used(config)):
        name = getattr(config.kernels, kind)
        if obstacle := _obstacle(config, kind, name):
            raise Refusal(f"kernels.{kind}={name} {obstacle}. Use kernels.{kind}=auto.")
        if starts_here and not is_installed(name):
            raise Refusal(
                f"kernels.{kind}={name} needs {LIBRARIES[name]}, which is not installed. Install it, or use auto."
            )


def _wants_fp8_experts(config: RunConfig) -> bool:
    return _has_float8(config) and config.precision.experts and not config.lora.rank


def _has_float8(config: RunConfig) -> bool:
    return config.precision.scaling in ("tensorwise", "rowwise")


def _obstacle(config: RunConfig, kind: str, name: str) -> str | None:
    """Returns the reason that the run cannot use the kernel, or None if it can."""
    if name == "auto":
        return None
    general = {
        "needs a GPU": config.on_cpu and name not in (*_ON_A_CPU, PLAIN),
        "needs an AMD GPU": name in _NEED_AMD and config.hw.vendor == "nvidia",
        "computes in BF16, and this run does not": name in _NEED_BF16 and config.precision.dtype != "bfloat16",
    }
    return next((reason for reason, holds in (general | KINDS[kind].obstacles(config, name)).items() if holds), None)


def _attention_names(config: RunConfig) -> list[str]:
    if _caps_scores(config) and not config.on_cpu:
        return ["flex", "flash", "blockwise"]
    if config.isolates_documents:
        return ["varlen", "sdpa", "flash", "aiter", "turbo"]
    return ["sdpa", "sdpa_flash", "sdpa_efficient", "flash", "aiter", "turbo"]


def _attention_obstacles(config: RunConfig, name: str) -> Obstacles:
    has_bands = backend_of(config).uses_model_classes
    for_packing = ("varlen", "sdpa", *((*GENERAL_ATTENTION, "flash", "aiter", "turbo") if has_bands else ()))
    # On ROCm, FlashAttention ignores its cap, and AITER's backward pass has none. `sdpa` turns to `blockwise`.
    takes_cap = name in (*GENERAL_ATTENTION, "sdpa", "sdpa_math") or (name, config.hw.vendor) == ("flash", "nvidia")
    return {
        "cannot be split by ring attention": uses_ring(config) and (name == "sdpa_math" or not is_sdpa(name)),
        "needs backend=transformers": name == "blockwise" and not has_bands,
        "cannot keep packed conversations apart": config.isolates_documents and name not in for_packing,
        "is for packed conversations": name == "varlen" and not config.isolates_documents,
        "needs BF16 on a GPU": name == "varlen" and not config.on_cpu and config.precision.dtype != "bfloat16",
        f"cannot cap scores as {config.model.name} does": not (takes_cap or config.on_cpu) and _caps_scores(config),
    }


def _caps_scores(config: RunConfig) -> bool:
    if not backend_of(config).uses_model_classes:
        return False
    return any(getattr(layer.mixer, "caps_scores", False) for layer in network_of(config.model).kinds)


def _grouped_mm_names(config: RunConfig) -> list[str]:
    if config.kernels.dispatch == "deepep":
        return ["turbo"]
    return ["torch", "loop"] if wants_torchao_experts(config) else ["torch", "turbo", "loop"]


def _grouped_mm_obstacles(config: RunConfig, name: str) -> Obstacles:
    has_fp8_experts = _has_float8(config) and config.precision.experts
    own_code = backend_of(config).uses_model_classes and why_experts_keep_their_code(config)
    return {
        f"cannot be used, since {own_code}": name in LIBRARIES and bool(own_code),
        "needs precision=fp8 or fp8_rowwise, with precision.experts": name == "turbo_fp8" and not has_fp8_experts,
    }


def _fp8_linear_obstacles(config: RunConfig, name: str) -> Obstacles:
    layout, precision = config.parallelism, config.precision
    obstacles = {"needs precision=fp8 or fp8_rowwise": not _has_float8(config)}
    if name != "turbo":
        return obstacles
    gathers_fp8 = precision.scaling == "tensorwise" and precision.all_gather and layout.dp_shard * layout.cp > 1
    return obstacles | {
        "needs backend=torchtitan": not backend_of(config).chooses_fp8_kernel,
        "takes its scales from the current tensor, unlike precision=fp8_delayed": precision.delayed,
        "does its own casts, unlike kernels.fused=triton": config.kernels.fused == "triton",
        "takes no weights split by parallelism.tp": layout.tp > 1,
        "needs precision.all_gather=false, since only torchao's weights can be gathered in FP8": gathers_fp8,
        **_ignored_overrides(config),
    }


def _fused_names(config: RunConfig) -> list[str]:
    has_block = wants_fused_block(config) and (config.precision.delayed or config.train.fuse_projections)
    return ["inductor", "triton"] if has_block else ["inductor"]


def _fused_obstacles(config: RunConfig, name: str) -> Obstacles:
    obstacles = {
        "needs precision=fp8 or fp8_delayed": config.precision.scaling != "tensorwise",
        "needs backend=torchtitan": not backend_of(config).chooses_fp8_kernel,
    }
    if name != "triton":
        return obstacles
    return obstacles | {
        "takes no weights split by parallelism.tp": config.parallelism.tp > 1,
        "does not serve a LoRA": bool(config.lora.rank),
        "cannot go with kernels.fp8_linear=turbo, which does its own casts": config.kernels.fp8_linear == "turbo",
        **_ignored_overrides(config),
    }


def _ignored_overrides(config: RunConfig) -> Obstacles:
    """Returns the obstacle that an override of torchao's FP8 layers is to a kernel that takes their place."""
    options = ("model.converters", "quantize.linear.float8.")
    return {f"would ignore backend.overrides.{key}": key.startswith(options) for key in config.backend.overrides}


KINDS = {
    "attention": Kind(lambda _: True, _attention_names, _attention_obstacles),
    "grouped_mm": Kind(lambda config: config.model.n_moe_layers > 0, _grouped_mm_names, _grouped_mm_obstacles),
    "recurrent": Kind(lambda config: bool(scan_of(config)), recurrent_names, recurrent_obstacles, usual=PLAIN),
    "dispatch": Kind(chooses_dispatch, lambda _: ["all_to_all", "deepep"], dispatch_obstacles, usual="all_to_all"),
    "fused": Kind(
        lambda config: config.precision.scaling == "tensorwise" and backend_of(config).chooses_fp8_kernel,
        _fused_names,
        _fused_obstacles,
        usual="inductor",
    ),
    "fp8_linear": Kind(
        lambda config: _has_float8(config) and backend_of(config).chooses_fp8_kernel and not config.lora.rank,
        lambda _: ["torchao", "turbo"],
        _fp8_linear_obstacles,
        usual="torchao",
    ),
    "all_gather": Kind(
        lambda config: config.kernels.all_gather != "auto" or len(candidates(config, "all_gather")) > 1,
        collectives.all_gather_names,
        collectives.all_gather_obstacles,
        usual="fsdp",
    ),
    "reduce_scatter": Kind(
        lambda config: config.kernels.reduce_scatter != "auto" or len(candidates(config, "reduce_scatter")) > 1,
        collectives.reduce_scatter_names,
        collectives.reduce_scatter_obstacles,
        usual="fsdp",
    ),
}
"""The kinds, in the order in which a run chooses them. Each choice is in the config when the next is made."""
