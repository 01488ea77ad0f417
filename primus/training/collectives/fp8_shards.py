"""Casts the shards of the weights that FSDP gathers in FP8 once a step. torchao would cast them for each gather."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from primus.config.schema import RunConfig
from primus.kernels.collectives import keeps_fp8_shards
from primus.kernels.fused.formats import saturated
from primus.training.collectives.units import Unit

Cast = tuple[tuple[Tensor], tuple[Tensor]]
"""A shard in FP8 and its scale, as torchao's `fsdp_pre_all_gather` returns them."""


class Fp8Shards:
    """The FP8 shards of a model. None outlives the `kept` block that it was cast in, so none can be out of date."""

    def __init__(self, units: Iterable[Unit], config: RunConfig, *, compiles: bool) -> None:
        self._has_room, self._compiles = keeps_fp8_shards(config), compiles
        self._kept: dict[int, Cast] | None = None
        for shard in (weight.sharded._local_tensor for unit in units for weight in unit.weights):
            if is_gathered_in_fp8(shard):
                shard.fsdp_pre_all_gather = functools.partial(self._before_gather, weakref.ref(shard))

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        self._kept = {} if self._has_room else None
        try:
            yield
        finally:
            self._kept = None

    def _before_gather(self, reference: Callable[[], Any], mesh: DeviceMesh) -> Cast:
        shard, kept = reference(), {} if self._kept is None else self._kept
        if id(shard) not in kept:
            kept[id(shard)] = self._cast(shard, mesh)
        return kept[id(shard)]

    def _cast(self, shard: Any, mesh: DeviceMesh) -> Cast:
        """Casts a shard. Before the first update it has no scale yet, and torchao finds one as it casts."""
        if not self._compiles or (scale := shard._precomputed_scale) is None:
            return type(shard).fsdp_pre_all_gather(shard, mesh)
        data = _compiled_cast()(in_any_length(shard._tensor.view(1, -1)), scale.detach(), shard._dtype)
        return (data.view(shard.shape),), (scale,)


def is_gathered_in_fp8(shard: Tensor) -> bool:
    return type(shard).__name__ == "WeightWithDynamicFloat8CastTensor"


def in_any_length(rows: Tensor) -> Tensor:
    """Returns the rows of a matrix, shaped so that one compiled kernel serves rows of any length.

    Each row is cut into pieces of a fixed size, from which the compiler knows that it can load aligned vectors.
    """
    pieces = rows.unflatten(1, (-1, math.gcd(rows.size(1), 64))).detach()  # a view's base would be compiled in
    torch._dynamo.maybe_mark_dynamic(pieces, 1)
    return pieces


@functools.cache
def _compiled_cast() -> Callable[..., Tensor]:
    return torch.compile(saturated)
