"""Everything that TorchTitan 0.2.2 needs in order to run on a CPU, each patch with its reason."""

import dataclasses
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

_KERNELS = "torchtitan.models.moe.kernels"
_histc = torch.histc


def import_torchtitan() -> None:
    """Must come before any other import of TorchTitan."""
    if "torchtitan" in sys.modules:
        return
    _load_kernels_without_triton()
    # With no accelerator TorchTitan assumes CUDA, and its modules copy that choice as they load.
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        importlib.import_module("torchtitan")
    torch.histc = _histc_of_integers  # type: ignore[assignment]
    # FP8 is emulated here, so the converters' checks for a capable GPU do not apply.
    for converter in ("float8", "mx"):
        module = sys.modules[f"torchtitan.components.quantization.{converter}"]
        vars(module)["has_cuda_capability"] = lambda *_: True


def _load_kernels_without_triton() -> None:
    """One file imports Triton, for the expert permutation, and has a CPU twin of its kernel.

    The stand-in goes again at once: Inductor breaks if it finds a Triton that is not real.
    """
    package = importlib.util.find_spec("torchtitan")
    assert package and package.origin, "torchtitan is not installed"
    spec = importlib.util.spec_from_file_location(_KERNELS, Path(package.origin).parent / "models/moe/kernels.py")
    assert spec and spec.loader
    kernels = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, {"triton": mock.Mock(), "triton.language": mock.Mock()}):
        spec.loader.exec_module(kernels)
    vars(kernels)["fill_indices_wrapper"] = kernels.fill_indices_cpu
    sys.modules[_KERNELS] = kernels


def _histc_of_integers(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The router counts its int64 choices with `histc`, whose CPU kernel takes only floats."""
    if input.is_floating_point():
        return _histc(input, bins, min, max)
    chosen = ((input.flatten() - min) * bins // (max - min)).clamp(max=bins - 1)
    return input.new_zeros(bins).scatter_add(0, chosen, torch.ones_like(chosen))


def adapt_model(model: nn.Module) -> None:
    """Called on each part of the model, once it is parallelised."""
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM
        if name.endswith("inner_attention"):
            module.register_forward_pre_hook(_local_heads)
        if type(module).__name__ == "Float8Linear":
            _emulate(module)


def _local_heads(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Qwen3 passes DTensors to attention under TP, and the CPU kernel has no rule for them."""
    return tuple(each.to_local() if isinstance(each, DTensor) else each for each in inputs)


def _emulate(linear: Any) -> None:
    """TorchTitan drops its `emulate` option when a recipe such as rowwise is named."""
    linear.config = dataclasses.replace(linear.config, emulate=True)
    products = linear.linear_mm_config
    linear.linear_mm_config = type(products)(*(product._replace(emulate=True) for product in products))
