"""Fills in `torch.cuda` as a ROCm build has it."""

import collections
import time
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tests.support.softgpu.device import MACHINE, beneath_python, native

_ROCM, _RCCL = "7.2.0", (2, 27, 7)


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device: Any = None, priority: int = 0, **_: Any) -> "Stream":
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index))


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, **_: Any) -> "Event":
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream: Any = None) -> None:
        super().record(stream or Stream())
        self.recorded_at = time.perf_counter()

    def elapsed_time(self, end: Any) -> float:
        """Returns milliseconds. The base class's own method takes no subclass."""
        return 1e3 * (end.recorded_at - self.recorded_at)


def install() -> None:
    torch.version.hip = torch.version.rocm = _ROCM
    vars(torch._C).update(
        _has_cuda=True,
        _cuda_getDeviceCount=lambda: MACHINE.gpus,
        _cuda_getDevice=lambda: torch.accelerator.current_device_index(),
        _cuda_setDevice=lambda index: torch.accelerator.set_device_index(index),
        _cuda_synchronize=lambda: torch.accelerator.synchronize(),
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_isCurrentStreamCapturing=lambda: False,
        _cuda_set_sync_debug_mode=lambda mode: native.set_sync_debug_mode(mode),
        _cuda_emptyCache=lambda: None,
        _cuda_resetPeakMemoryStats=lambda index: native.reset_peak(),
        _cuda_CUDAAllocator_AllocatorState=type("AllocatorState", (), {}),
        _set_cached_tensors_enabled=lambda enabled: None,
    )
    # Dynamo tells torch's functions apart by identity, so each name gets one of its own.
    vars(torch.cuda).update(
        _initialized=True,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),
        device_count=lambda: MACHINE.gpus,
        get_device_properties=_properties,
        get_arch_list=lambda: [MACHINE.card.arch],
        memory_stats=_memory_stats,
        mem_get_info=_free_and_total_bytes,
        default_generators=tuple(native.default_generator(index) for index in range(MACHINE.gpus)),
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: Stream(device),
        default_stream=lambda device=None: Stream(device),
        set_stream=lambda stream: None,
    )
    vars(torch.cuda.memory).update(memory_stats=_memory_stats)
    vars(torch.cuda.graphs).update(_cuda_isCurrentStreamCapturing=lambda: False)
    vars(torch.cuda.nccl).update(version=lambda: _RCCL)
    vars(torch._C._dynamo.guards).update(_empty_strided_cuda=_empty_strided)
    _replace_for_the_device("resize_", _resize_storage)
    _replace_for_the_device("clone", lambda storage: _bytes_of(storage).clone().untyped_storage())


def _properties(device: object = None) -> types.SimpleNamespace:
    card = MACHINE.card
    return types.SimpleNamespace(
        name=card.product,
        gcnArchName=f"{card.arch}:sramecc+:xnack-",
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory_gib << 30,
        multi_processor_count=card.compute_units,
        shared_memory_per_block=card.shared_memory_kib << 10,
        shared_memory_per_multiprocessor=card.shared_memory_kib << 10,
        warp_size=64,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        L2_cache_size=4 << 20,
        memory_clock_rate=1_300_000,
        memory_bus_width=8192,
        clock_rate=2_100_000,
        is_integrated=False,
        pci_domain_id=0,
        pci_bus_id=5,
        pci_device_id=0,
        uuid="software",
    )


def _memory_stats(device: object = None) -> dict[str, int]:
    """Returns the allocator's statistics. No blocks are cached, so reserved memory equals allocated memory."""
    current, peak = native.memory()
    stats = collections.defaultdict[str, int](int)
    for kind in ("allocated", "reserved", "active", "requested"):
        stats |= {f"{kind}_bytes.all.current": current, f"{kind}_bytes.all.peak": peak}
    return stats


def _free_and_total_bytes(device: object = None) -> tuple[int, int]:
    total = MACHINE.card.memory_gib << 30
    return total - native.memory()[0], total


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before = torch.accelerator.current_device_index()
    torch.accelerator.set_device_index(index)
    return before


def _empty_strided(size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with beneath_python():
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    native.resize_storage(_bytes_of(storage), size)
    return storage


def _replace_for_the_device(name: str, replacement: Callable[..., torch.UntypedStorage]) -> None:
    """Supplies a storage method for the GPU, which a CPU build of torch lacks."""
    original = getattr(torch.UntypedStorage, name)

    def method(storage: torch.UntypedStorage, *args: Any) -> torch.UntypedStorage:
        if storage.device.type != "cuda":
            return original(storage, *args)
        with beneath_python():
            return replacement(storage, *args)

    setattr(torch.UntypedStorage, name, method)
