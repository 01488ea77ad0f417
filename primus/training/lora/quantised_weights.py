"""Rounds a frozen weight to FP8, and stands in for it where a model's weights are loaded or saved."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_SMALLEST_MAXIMUM = 2.0**-60
_LARGEST_VALUE = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}
"""The largest value that a weight is scaled to. FNUZ's own, 240, is the byte 0x7F, which can make packed bytes read as
a NaN. A GPU's copy need not keep a NaN's bits."""


def quantise(matrix: Tensor, dtype: torch.dtype, *, by_row: bool) -> tuple[Tensor, Tensor]:
    """Returns a matrix in FP8, and the scale that restores its values.

    The scales are powers of two. A restored weight is then exact, and quantising it again changes nothing.
    """
    maximum = matrix.abs().amax(1, keepdim=True) if by_row else matrix.abs().max()
    mantissa, exponent = maximum.float().clamp(min=_SMALLEST_MAXIMUM).frexp()
    top_mantissa, top_exponent = math.frexp(_LARGEST_VALUE[dtype])
    scale = (exponent - top_exponent + (mantissa > top_mantissa)).float().exp2().where(maximum.isfinite(), torch.nan)
    return (matrix / scale).to(dtype).contiguous(), scale


class Holder(Protocol):
    """What holds a weight in FP8."""

    @property
    def packed(self) -> Tensor:
        """Returns the FP8 bytes, under the weight's own type."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def weight(self) -> Tensor: ...

    def load(self, whole: Tensor) -> None: ...


class QuantisedWeight(Tensor):
    """Stands in for a quantised weight. Copying a whole tensor into it loads that, and reading restores it."""

    layer: Holder

    def __new__(cls, layer: Holder) -> "QuantisedWeight":
        stand_in = Tensor._make_wrapper_subclass(cls, layer.shape, dtype=layer.packed.dtype, device=layer.packed.device)
        stand_in.layer = layer
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].layer)
        if operator is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            args[0].layer.load(args[1])
            return args[0]
        args, kwargs = tree_map_only(cls, lambda each: each.layer.weight, (args, kwargs or {}))
        return operator(*args, **kwargs)
