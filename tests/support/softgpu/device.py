"""Gives the Python half what it needs of the C++ device in `csrc`, and registers the kernels of both."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from tests.support.softgpu.machine import this_machine

Function = TypeVar("Function", bound=Callable[..., Any])
MACHINE = this_machine()
native: Any = torch.ops.softgpu
aten: Any = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_kernels: dict[str, Callable[..., Any]] = {}


def kernel(*names: str) -> Callable[[Function], Function]:
    """Makes a function the device's kernel for these ATen operators. Any other operator runs its CPU kernel."""

    def add(function: Function) -> Function:
        _kernels.update(dict.fromkeys(names, function))
        return function

    return add


def register_kernels() -> None:
    warnings.filterwarnings("ignore", "Warning only once for all operators")  # that a kernel was replaced
    for name, function in _kernels.items():
        _library.impl(name, _as_a_kernel(function), "CUDA")
    native.install(MACHINE.gpus, (MACHINE.free_mib or MACHINE.card.memory_gib << 10) << 20, MACHINE.hollow)


def _as_a_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        require_one_device(*args, *kwargs.values())
        with beneath_python():
            return function(*args, **kwargs)

    return run


@contextlib.contextmanager
def beneath_python() -> Iterator[None]:
    """Hides what stands for a kernel's own work from dispatch modes, function modes and Dynamo."""
    frames = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(frames)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    before = native.set_uncounted(True)
    try:
        yield
    finally:
        native.set_uncounted(before)


def on_host(tensor: Tensor) -> Tensor:
    """Returns a CPU tensor over the same bytes."""
    return native.on_host(tensor)


def skips_arithmetic(*tensors: Tensor | None) -> bool:
    return MACHINE.hollow and any(each is not None and native.is_large(each) for each in tensors)


def require(condition: object, message: str) -> None:
    """Fails as torch's own checks do."""
    if not condition:
        raise RuntimeError(message)


def require_one_device(*arguments: object) -> None:
    """Tensors of no dimensions are let through, since attention keeps its seeds on the CPU."""
    devices = {each.device for each in arguments if isinstance(each, Tensor) and each.ndim}
    require(len(devices) < 2, f"Expected all tensors to be on the same device, but found {sorted(map(str, devices))}")
