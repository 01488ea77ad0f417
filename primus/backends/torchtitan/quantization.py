"""Decides whether the experts can use FP8, and reports which layers really do."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torchtitan.models.moe.moe import GroupedExperts

from primus.backends.torchtitan.kernels import chosen
from primus.config.schema import RunConfig

EXPERT_OPTIONS = {
    "model.converters": ["quantize.linear.float8", "quantize.grouped_mm.float8"],
    "quantize.grouped_mm.float8.fqns": ["moe.experts"],
}


def why_no_fp8_experts(config: RunConfig, device: torch.device) -> str | None:
    """Of a run with FP8 and experts. torchao's kernel is the only one that TorchTitan can use."""
    obstacles = {
        "precision.experts is false": not config.precision.experts,
        "there is no FP8 kernel for them on a CPU": config.on_cpu,
        "TorchTitan has MXFP8 experts only on NVIDIA Blackwell": config.precision.scaling == "mx",
        "torchao's kernel lacks gfx942's kind of FP8": config.hw.arch == "gfx942",
        "torchao's kernel needs kernels.grouped_mm=torch": chosen(config, "grouped_mm") != "torch",
        "torchao's kernel excludes PP and CP": config.parallelism.pp * config.parallelism.cp > 1,
        "their size is not a multiple of 16": config.model.moe.ffn_dim % (16 * config.parallelism.tp) != 0,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None) or _try_kernel(device)


def _try_kernel(device: torch.device) -> str | None:
    """Whether a PyTorch build has the kernel depends on its flags, so the only way to know is to call it."""
    try:
        from torchao.prototype.moe_training.scaled_grouped_mm import _quantize_then_scaled_grouped_mm

        tokens = torch.ones(64, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        weights = torch.ones(2, 128, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        ends = torch.tensor([32, 64], dtype=torch.int32, device=device)
        out = _quantize_then_scaled_grouped_mm(tokens, weights.transpose(-2, -1), ends)
        out.backward(torch.ones_like(out))
    except Exception as error:
        return f"torchao's kernel does not run here ({type(error).__name__}: {error})"
    return None


def converted_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if _is_converted(module)]


def _is_converted(module: Any) -> bool:
    if isinstance(module, GroupedExperts):
        weight = module.w1.detach()
        return type(weight.to_local() if isinstance(weight, DTensor) else weight) is not torch.Tensor
    return type(module).__name__ in ("Float8Linear", "MXLinear")
