"""Adjusts Mamba's layers, mostly for mamba-ssm's kernels, which run them on a GPU in AMD's image."""

import importlib.util

import torch
from torch import nn

from primus.config.schema import RunConfig

_READ_BY_THE_FUSED_KERNEL = ("out_proj", "x_proj")


def is_mixer(module: nn.Module) -> bool:
    return hasattr(module, "A_log") and hasattr(module, "D")


def call_replaced_projections(model: nn.Module) -> None:
    """Has each mixer call any projection that has an adapter or computes in FP8.

    In training, a mixer hands its projections' `.weight` to one fused kernel and never calls them. In evaluation
    mode it runs separate kernels for the convolution and the scan, which have gradients too, and calls the projections.
    """
    for mixer in filter(is_mixer, model.modules()):
        projections = (getattr(mixer, name) for name in _READ_BY_THE_FUSED_KERNEL if hasattr(mixer, name))
        if any(type(each) is not nn.Linear for each in projections):
            mixer.training = False


def cast_multipliers(model: nn.Module, dtype: str) -> None:
    """Casts the buffer by which Falcon-H1 multiplies its projections, since its convolution refuses float32."""
    for mixer in filter(is_mixer, model.modules()):
        if "mup_vector" in (buffers := dict(mixer.named_buffers(recurse=False))):
            mixer.mup_vector = buffers["mup_vector"].to(getattr(torch, dtype))


def has_scan_kernels(module: nn.Module, config: RunConfig) -> bool:
    """Returns whether mamba-ssm's kernels run a part of the module, which must then stay uncompiled.

    Under the compiler, transformers 5.10 gives up those kernels for its slow scan.
    """
    return not config.on_cpu and any(map(is_mixer, module.modules())) and bool(importlib.util.find_spec("mamba_ssm"))
