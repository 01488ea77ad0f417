"""Has Triton compile each kernel, Inductor's too, to the card's machine code. A launch evaluates the kernel's IR."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.amd.driver import HIPDriver
from triton.backends.compiler import GPUTarget
from triton.backends.driver import GPUDriver
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from tests.support.softgpu import counts
from tests.support.softgpu.device import MACHINE, beneath_python, native, on_host, skips_arithmetic
from tests.support.softgpu.ttir import Kernel

_FLEX_SQUARE = 128


class _Driver(HIPDriver):
    def __init__(self) -> None:
        GPUDriver.__init__(self)  # HIPDriver's own would load ROCm

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("hip", MACHINE.card.arch, 64)

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """Every candidate of `triton.autotune` takes equally long, so the first that compiles is chosen."""

        def run_once(launch: Callable[[], object], quantiles: Sequence[float], **_: Any) -> list[float]:
            launch()
            return [1.0] * len(quantiles)

        return run_once


def install() -> None:
    triton.runtime.driver.set_active(_Driver())
    CompiledKernel._init_handles = _load
    triton.runtime.cache.triton_key = lambda: triton.__version__  # or every process would hash half a gigabyte
    triton.knobs.compilation.disable_line_info = True  # only a debugger reads it, and it takes a fifth of the time


def choose_without_timing() -> None:
    """Makes Inductor take the first candidate that fits and spills no registers, in place of timing them."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def compile_one(tuner: Any) -> None:
        if tuner.compile_results:
            return
        results = []
        for config in tuner.configs:
            results.append(tuner._precompile_config(config))
            if _shortcomings(results[-1].kernel) == (False, 0):
                break
        tuner.compile_results, tuner.configs = [min(results, key=lambda each: _shortcomings(each.kernel))], None

    CachingAutotuner._precompile_worker = compile_one  # type: ignore[method-assign]


def _shortcomings(compiled: Any) -> tuple[bool, int]:
    """Returns whether a kernel needs more shared memory than the card has, and the registers that it spills."""
    return compiled.metadata.shared > MACHINE.card.shared_memory_kib << 10, _figure(compiled, "vgpr_spill_count")


def _figure(compiled: Any, name: str) -> int:
    (figure,) = re.findall(rf"\.{name}:\s+(\d+)", compiled.asm["amdgcn"])
    return int(figure)


def _load(compiled: Any) -> None:
    if compiled._run is not None:
        return
    is_too_large, compiled.n_spills = _shortcomings(compiled)
    if is_too_large:
        raise OutOfResources(compiled.metadata.shared, MACHINE.card.shared_memory_kib << 10, "shared memory")
    compiled.n_regs, compiled._run = _figure(compiled, "vgpr_count"), _Launcher(compiled)


class _Launcher:
    def __init__(self, compiled: Any) -> None:
        self._name, self._ttir, self._spills = compiled.name, compiled.asm["ttir"], compiled.n_spills
        self._signature: dict[str, str] = compiled.src.signature

    @functools.cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self._ttir)

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        """The kernel's arguments follow a stream, a function, two kinds of metadata and two hooks."""
        given = zip(self._signature.items(), rest[6:], strict=True)
        arguments = {name: value for (name, kind), value in given if kind != "constexpr"}
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        for name, tensor in tensors.items():
            if not tensor.is_cuda:
                raise ValueError(
                    f"Pointer argument {name} of {self._name} cannot be accessed from Triton (cpu tensor?)"
                )
        with beneath_python():
            self._count(tensors)
            if not skips_arithmetic(*tensors.values()):
                self._kernel.launch(
                    (x, y, z), [_memory_of(each) if isinstance(each, Tensor) else each for each in arguments.values()]
                )

    def _count(self, tensors: dict[str, Tensor]) -> None:
        """A kernel is taken to read or write each argument once, and to do both to Inductor's `in_out_ptr`."""
        moved = sum(
            min(each.nbytes, each.untyped_storage().nbytes()) * (2 if name.startswith("in_out_ptr") else 1)
            for name, each in tensors.items()
        )
        if "arg_KV_NUM_BLKS" in tensors:
            native.add_launch("attention flex" + " backward" * ("arg_DO" in tensors), 0, _flex_flops(tensors))
        else:
            native.add_launch(self._name, moved, 0)
        counts.spills[self._name] = max(self._spills, counts.spills.get(self._name, 0))


def _flex_flops(tensors: dict[str, Tensor]) -> float:
    """Returns the FLOPs of a FlexAttention kernel, which computes each square of scores that its mask lists."""
    q, k, v, lse = (tensors[f"arg_{name}"].numel() for name in ("Q", "K", "V", "LSE"))
    squares = on_host(tensors["arg_KV_NUM_BLKS"]) + on_host(tensors["arg_FULL_KV_NUM_BLKS"])
    scores, key_size = lse * _FLEX_SQUARE * squares.float().mean().item(), q / lse
    keys, values = (3, 2) if "arg_DO" in tensors else (1, 1)
    return 2 * scores * key_size * (keys + values * v / k)


def _memory_of(tensor: Tensor) -> Any:
    """Returns the bytes from the tensor's first element to the end of its storage."""
    whole = torch.empty(0, dtype=torch.uint8).set_(on_host(tensor).untyped_storage())
    return whole.numpy()[tensor.storage_offset() * tensor.itemsize :]
