"""FP8 and MXFP4 in TorchTitan's models: Primus-Turbo's linear layers, FP8 experts, and a count of converted layers."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchtitan.components.quantization.utils import module_filter_fn
from torchtitan.config import JobConfig
from torchtitan.models.moe.moe import GroupedExperts
from torchtitan.protocols.model_converter import register_model_converter

from primus.backends.torchtitan.native_options import EMULATED_MXFP4, TURBO_MXFP4, TURBO_MXFP8
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels import mxfp4, turbo
from primus.kernels.benchmark import time_kernels
from primus.kernels.catalog import TURBO_FP8, chosen_kernel, is_installed
from primus.kernels.grouped_mm import expert_inputs, grouped_mm_kernel
from primus.kernels.turbo_ops import MX_BLOCK
from primus.training.collectives.fp8_shards import is_gathered_in_fp8
from primus.training.patching import replace
from primus.training.tensors import plain_name

_CONVERTERS = (TURBO_FP8, TURBO_MXFP8, TURBO_MXFP4, EMULATED_MXFP4)


class TurboLinear(nn.Linear):
    """A linear layer on Primus-Turbo's FP8 or MXFP4 GEMM, or on the emulation of the latter.

    It is the only layer for MXFP8 on AMD's GPUs: torchao lays out its scales for NVIDIA's, and ROCm reads them in
    another order.
    """

    multiply: Callable[[Tensor, Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        out = self.multiply(input.flatten(0, -2).bfloat16(), self.weight.bfloat16())
        return out.unflatten(0, input.shape[:-1]).type_as(input)


class _TurboConverter:
    """The TorchTitan model converter that turns linear layers into `TurboLinear`s."""

    def __init__(self, job: JobConfig, _dims: Any) -> None:
        self._job, self._is_mx, linear = job, TURBO_FP8 not in job.model.converters, job.quantize.linear
        if not (is_installed("turbo") or EMULATED_MXFP4 in job.model.converters):
            other = "precision=fp8" if self._is_mx else "kernels.fp8_linear=torchao"
            raise RunFailure(f"Primus-Turbo is not installed. Use AMD's image, or {other}.")
        self._never = (linear.mx if self._is_mx else linear.float8).filter_fqns

    def convert(self, model: nn.Module) -> None:
        block = MX_BLOCK if self._is_mx else 1
        for name, module in model.named_modules():
            if module_filter_fn(module, name, self._never) and not any(size % block for size in module.weight.shape):
                module.__class__, module.multiply = TurboLinear, _gemm(self._job).multiply

    def post_optimizer_hook(self, model: Any) -> None:
        """Does nothing: Primus-Turbo takes each scale from its tensor as the tensor is used."""


@functools.cache
def register_converter() -> None:
    for name in _CONVERTERS:
        register_model_converter(_TurboConverter, name)


def breaks_graph(job: JobConfig) -> bool:
    """Returns whether a compiled block has a graph break at each linear layer, as it may with a newer Primus-Turbo."""
    return any(name in _CONVERTERS for name in job.model.converters) and _gemm(job).breaks_graph


def _gemm(job: JobConfig) -> turbo.Gemm:
    names = job.model.converters
    if TURBO_MXFP4 in names or EMULATED_MXFP4 in names:
        return mxfp4.linear(emulated=EMULATED_MXFP4 in names)
    return turbo.linear("mx" if TURBO_MXFP8 in names else job.quantize.linear.float8.recipe_name or "tensorwise")


def expert_options(config: RunConfig, device: torch.device) -> tuple[dict[str, Any], list[str]]:
    """Returns TorchTitan's options for FP8 experts, and notes for the user. All ranks call it together."""
    has_fp8_experts = config.precision.scaling and config.model.n_moe_layers and not config.lora.rank
    if not has_fp8_experts or chosen_kernel(config, "grouped_mm") == "turbo_fp8":
        return {}, []
    obstacles: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(obstacles, _why_not_torchao_experts(config, device))
    if obstacle := next(filter(None, obstacles), None):
        return {}, [f"The routed experts stay in {config.precision.dtype}: {obstacle}."]
    linear = TURBO_FP8 if config.kernels.fp8_linear == "turbo" else "quantize.linear.float8"
    converters = [linear, "quantize.grouped_mm.float8"]
    return {"model.converters": converters, "quantize.grouped_mm.float8.fqns": ["moe.experts"]}, []


def forget_scales(weights: Iterable[Tensor]) -> None:
    """Drops the scales that torchao precomputes after each update for FSDP's all-gather in FP8.

    torchao then computes each scale as it gathers the weight.
    """
    for shard in (each._local_tensor for each in weights if isinstance(each, DTensor)):
        if is_gathered_in_fp8(shard):
            replace(shard, "_precomputed_scale", None)


def converted_layers(model: nn.Module, grouped_mm: str = "loop") -> list[str]:
    return [name for name, module in model.named_modules() if _is_converted(module, grouped_mm)]


def count_converted(config: RunConfig, parts: list[nn.Module], dims: Any) -> Counter[str]:
    """Counts the FP8 layers of all pipeline stages, by their names within a block. All ranks call it together."""
    grouped_mm = chosen_kernel(config, "grouped_mm")
    on_this_stage = [plain_name(name) for part in parts for name in converted_layers(part, grouped_mm)]
    stages = [on_this_stage] * dims.pp
    if dims.pp_enabled:
        dist.all_gather_object(stages, on_this_stage, group=dims.get_mesh("pp").get_group())
    if not any(stages):
        raise RunFailure("No layer could be converted: their sizes must be multiples of 16, or of 32 for MX.")
    return Counter(name.split(".", 2)[-1] for stage in stages for name in stage)


def _why_not_torchao_experts(config: RunConfig, device: torch.device) -> str | None:
    obstacles = {
        "precision.experts is false": not config.precision.experts,
        "there is no FP8 kernel for them on a CPU": config.on_cpu,
        "Primus has no MXFP4 kernel for them": config.precision.bits == 4,
        "TorchTitan has MXFP8 experts only on NVIDIA Blackwell": config.precision.scaling == "mx",
        "on gfx942 they need kernels.grouped_mm=turbo_fp8": config.hw.arch == "gfx942",
        "torchao's kernel needs kernels.grouped_mm=torch": chosen_kernel(config, "grouped_mm") != "torch",
        "torchao's kernel excludes PP and CP": config.parallelism.pp * config.parallelism.cp > 1,
        "their size is not a multiple of 16": config.model.moe.ffn_dim % (16 * config.parallelism.tp) != 0,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None) or _check_torchao_kernel(config, device)


def _check_torchao_kernel(config: RunConfig, device: torch.device) -> str | None:
    """Returns what is wrong with torchao's FP8 grouped GEMM on this rank, or None if it computes correctly.

    Whether a build of PyTorch has the kernel depends on its flags, so the only way to know is to call it.
    """
    rows, weights, counts = expert_inputs(config, device)

    def multiply(rows: Tensor, weights: Tensor) -> Tensor:
        from torchao.prototype.moe_training.scaled_grouped_mm import _quantize_then_scaled_grouped_mm

        return _quantize_then_scaled_grouped_mm(rows, weights.transpose(-2, -1), counts.cumsum(0, dtype=torch.int32))

    def reference(rows: Tensor, weights: Tensor) -> Tensor:
        return grouped_mm_kernel("loop")(rows, weights, counts)

    problem = time_kernels(["torchao"], lambda _: multiply, reference, [rows, weights])["torchao"].problem
    return problem and f"torchao's kernel failed its check, since {problem}"


def _is_converted(module: Any, grouped_mm: str) -> bool:
    if isinstance(module, GroupedExperts):
        weight = module.w1.detach()
        wrapped = type(weight.to_local() if isinstance(weight, DTensor) else weight) is not torch.Tensor
        return wrapped or grouped_mm == "turbo_fp8"
    return type(module).__name__ in ("Float8Linear", "MXLinear", "TurboLinear")
