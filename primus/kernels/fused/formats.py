"""What the fused operators take and return: FP8 types, scales and layouts, and how attention's heads are arranged."""

from typing import NamedTuple

import torch
from torch import Tensor

GEMM_MULTIPLE = 16
"""An FP8 GEMM's inner dimension must be a multiple of this. In a weight's gradient, that dimension is the tokens."""
_SMALLEST_MAXIMUM = 1e-12


class Cast(NamedTuple):
    """Says how an operator casts its result to FP8, and which layouts it writes."""

    dtype: torch.dtype
    scale: Tensor | None = None
    """The float32 scalar that multiplies the values. With None it comes from their maximum, in one more pass."""
    rows: bool = True
    columns: bool = True
    plain: bool = False


class Fp8(NamedTuple):
    """An operator's result, as a matrix of tokens by width. A layout that was not asked for is None.

    The result is rounded to the inputs' type, multiplied by `scale`, and saturated at the FP8 type's largest value.
    """

    rows: Tensor | None
    """`[tokens, width]`, contiguous."""
    columns: Tensor | None
    """`[width, tokens]`, contiguous, with zeros after the tokens up to a multiple of `GEMM_MULTIPLE`."""
    plain: Tensor | None
    """The result before the cast, in the inputs' type and with their leading dimensions."""
    scale: Tensor
    """The scale that was used. `torch._scaled_mm` takes its reciprocal."""
    maximum: Tensor
    """The largest magnitude before scaling, as a float32 scalar. It is NaN or infinite if any value is."""


class Heads(NamedTuple):
    """Describes the output of the joint projection of queries, keys and values."""

    queries: int
    keys: int
    size: int
    groups: int = 1
    """The columns come in this many equal groups, each with a slice of the queries, of the keys and of the values."""

    @property
    def widths(self) -> list[int]:
        """Returns the number of columns that one group has of the queries, of the keys and of the values."""
        return [count * self.size // self.groups for count in (self.queries, self.keys, self.keys)]


class Positions(NamedTuple):
    """The angles of the rotary embedding."""

    table: Tensor
    """Complex `[positions, size / 2]` rotates neighbouring values, as Llama does. Real `[positions, 2 * size]`, the
    cosines and then the sines, rotates a head's first half with its second, as Qwen3 does."""
    indices: Tensor | None = None
    """Each token's row of the table, as `[batch or 1, tokens]`. With None, every sample counts from 0."""


class HeadNorms(NamedTuple):
    """The RMS norms that Qwen3 applies to each head of the queries and of the keys, before it rotates them."""

    query: Tensor
    key: Tensor
    eps: float


def fp8_types(arch: str | None) -> tuple[torch.dtype, torch.dtype]:
    """Returns the E4M3 and the E5M2 type that a GPU multiplies, given its `hw.arch`."""
    if arch == "gfx942":
        return torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
    return torch.float8_e4m3fn, torch.float8_e5m2


def scale_for(maximum: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the scale that takes `maximum` to the type's largest value, as torchao computes it.

    The division is in float64, since compiled and eager code round a division in float32 differently.
    """
    return (torch.finfo(dtype).max / maximum.double().clamp(min=_SMALLEST_MAXIMUM)).float()


def saturated(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales values in float32 and casts them to FP8. Those past the type's range become its largest."""
    largest = torch.finfo(dtype).max
    return (values.float() * scale).clamp(-largest, largest).to(dtype)


def padded(tokens: int) -> int:
    """Returns the length that a row of `Fp8.columns` has for this many tokens."""
    return (tokens + GEMM_MULTIPLE - 1) // GEMM_MULTIPLE * GEMM_MULTIPLE
