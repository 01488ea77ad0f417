"""Installs each part of the software GPU when its library is imported, so the launching side still loads no torch."""

import ctypes
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tests.support.softgpu.machine import BUILT

_INSTALLERS = {
    "torch": ("kernels.install", "runtime.install", "rccl.install", "custom_ops.install"),
    "torch.distributed._symmetric_memory": ("symmetric_memory.install",),
    "triton": ("triton_driver.install",),
    "torch._inductor.runtime.triton_heuristics": ("triton_driver.choose_without_timing",),
    "primus.tasks.measure.mirror": ("rccl.check_mirrored_collectives",),
    "primus.worker.loop": ("counts.record_steps",),
}
_INDUCTOR = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its worker processes would take longer to start than to compile
    "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",  # only a GPU build of torch has that launcher
    "TORCHINDUCTOR_SHAPE_PADDING": "0",  # it pads a GEMM if that is timed to be faster
    "TORCHINDUCTOR_DYNAMIC_SCALE_RBLOCK": "0",  # it adds a candidate for the same kind of timing
}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _INSTALLERS or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            if name == "torch":  # first, since torch looks for a GPU's hooks only once
                ctypes.CDLL(str(BUILT / "device.so"))
            execute(module)
            for installer in _INSTALLERS[name]:
                part, function = installer.split(".")
                getattr(importlib.import_module(f"{__package__}.{part}"), function)()

        loader.exec_module = execute_and_install
        return spec


def watch() -> None:
    os.environ.update(_INDUCTOR)
    sys.meta_path.insert(0, _Finder())
