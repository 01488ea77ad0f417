"""The patches with which TorchTitan 0.2.2 loads without its data loaders, and runs on a CPU.

They must be in place before TorchTitan loads, so this module does not import it at the top.
"""

import dataclasses
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from primus.config.schema import RunConfig
from primus.training.patching import replace, replaced

_KERNELS = "torchtitan.models.moe.kernels"
_histc = torch.histc


def apply(config: RunConfig) -> None:
    """Prepares the import of TorchTitan for the run. Call it before any module that imports TorchTitan is loaded."""
    # Primus brings its own data. TorchTitan's loaders would import `datasets`, at a second and 100 MB a rank.
    loaders = ModuleType("torchtitan.hf_datasets.text_datasets")
    vars(loaders).update(build_text_dataloader=None, build_text_validation_dataloader=None)
    sys.modules.setdefault(loaders.__name__, loaders)
    if config.on_cpu:
        import_torchtitan()


def import_torchtitan() -> None:
    """Imports TorchTitan for a CPU. It must come before any other import of TorchTitan."""
    if "torchtitan" in sys.modules:
        return
    _load_kernels_without_triton()
    # With no accelerator TorchTitan assumes CUDA, and its modules copy that choice as they load.
    with replaced("torch._utils", _get_available_device_type=lambda: "cpu"):
        importlib.import_module("torchtitan")
    replace(torch, "histc", _histc_of_integers)
    # FP8 is emulated here, so the converters' checks for a capable GPU do not apply.
    for converter in ("float8", "mx"):
        replace(f"torchtitan.components.quantization.{converter}", "has_cuda_capability", lambda *_: True)


def _load_kernels_without_triton() -> None:
    """Loads the one file of TorchTitan that imports Triton, with the CPU version of its expert permutation.

    The stub of Triton is removed at once, since Inductor breaks if it finds a Triton that is not real.
    """
    package = importlib.util.find_spec("torchtitan")
    assert package and package.origin, "torchtitan is not installed"
    spec = importlib.util.spec_from_file_location(_KERNELS, Path(package.origin).parent / "models/moe/kernels.py")
    assert spec and spec.loader
    kernels = importlib.util.module_from_spec(spec)
    stub: Any = SimpleNamespace(jit=lambda kernel: kernel, language=SimpleNamespace(constexpr=int))
    stubs = {"triton": stub, "triton.language": stub.language}
    real = {name: sys.modules[name] for name in stubs if name in sys.modules}
    sys.modules.update(stubs)
    try:
        spec.loader.exec_module(kernels)
    finally:
        for name in stubs:
            del sys.modules[name]
        sys.modules.update(real)
    replace(kernels, "fill_indices_wrapper", kernels.fill_indices_cpu)
    sys.modules[_KERNELS] = kernels


def _histc_of_integers(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Stands in for `torch.histc`, whose CPU kernel takes only floats. The router counts its int64 choices with it."""
    if input.is_floating_point():
        return _histc(input, bins, min, max)
    chosen = ((input.flatten() - min) * bins // (max - min)).clamp(max=bins - 1)
    return input.new_zeros(bins).scatter_add(0, chosen, torch.ones_like(chosen))


def adapt_model(model: nn.Module) -> None:
    """Makes the model, or a pipeline stage, run on a CPU. Call it once that part is parallelised."""
    for name, module in model.named_modules():
        if name.endswith("inner_attention"):
            module.register_forward_pre_hook(_local_heads)
        if type(module).__name__ == "Float8Linear":
            _emulate(module)


def _local_heads(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Unwraps the DTensors that Qwen3 passes to attention under TP. The CPU's kernel has no sharding rule for them."""
    return tuple(each.to_local() if isinstance(each, DTensor) else each for each in inputs)


def _emulate(linear: Any) -> None:
    """Makes an FP8 layer emulate its GEMMs. TorchTitan drops its `emulate` option if a recipe is named."""
    linear.config = dataclasses.replace(linear.config, emulate=True)
    gemms = linear.linear_mm_config
    linear.linear_mm_config = type(gemms)(*(gemm._replace(emulate=True) for gemm in gemms))
