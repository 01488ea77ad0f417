"""Opens a language model's files so that quantised weights read as plain ones, a slice at a time.

transformers decodes FP4 and multiplies by the scales. Its routine takes a block's size from the number of scales, which
is wrong where the last block is partial, so it is given whole blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from primus.training.tensors import open_weights
from primus.weights.quantised_tensors import Quantised, plain_tensors
from primus.weights.shards import TRANSFORMERS

_VALUES_AT_ONCE = 2**23
_EXPONENT_BIAS = 127


def open_model(folder: Path) -> dict[str, Any]:
    """Opens a `transformers` folder like `open_weights`, with the tensors that it has once it is dequantised."""
    files = open_weights(folder, TRANSFORMERS)
    return {
        name: Dequantised(each, files) if isinstance(each, Quantised) else files[name]
        for name, each in plain_tensors(folder).items()
    }


@dataclass(frozen=True)
class Dequantised:
    """A stand-in for an open safetensors file, and for its slice, that has one quantised weight.

    Values come in float32, or in BF16 where that holds them exactly. They are rounded only where they are put.
    """

    weight: Quantised
    files: Mapping[str, Any]
    device: torch.device | None = None

    def on(self, device: torch.device) -> "Dequantised":
        """Returns the same weight, to be dequantised on that device."""
        return replace(self, device=device)

    def get_tensor(self, name: str) -> Tensor:
        return self[(slice(None),)]

    def get_slice(self, name: str) -> "Dequantised":
        return self

    def get_shape(self) -> list[int]:
        return self.weight.shape

    def __getitem__(self, region: tuple[slice, ...]) -> Tensor:
        """Returns a region. Of the first axis, only the region's rows or experts are read."""
        shape, wanted = self.weight.shape, range(self.weight.shape[0])[region[0]]
        dtype = torch.bfloat16 if self.weight.packing == "transposed fp4" else torch.float32
        result = torch.empty(len(wanted), *shape[1:], dtype=dtype, device=self.device)
        if len(shape) == 2:
            self._fill(result, None, wanted.start)
        else:
            for matrix, expert in zip(result, wanted, strict=True):
                self._fill(matrix, expert, 0)
        return result[(slice(None), *region[1:])]

    def _fill(self, result: Tensor, expert: int | None, first_row: int) -> None:
        """Fills `result` with rows of the matrix, or of one expert's matrix."""
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        weight, (rows, columns) = self.weight, self.weight.shape[-2:]
        if weight.packing == "transposed fp4":
            result.copy_(convert_moe_packed_tensors(self._read("values", expert), self._read("scales", expert))[0])
            return
        (height, width), scales = weight.block, _as_float(self._read("scales", expert))
        scales = scales.reshape(-(-rows // height), -1)
        if "global_scale" in weight.parts:
            scales = scales / self._read("global_scale", expert).float().reshape(())
        zero_points = self._zero_points(expert, scales.shape)
        groups = torch.arange(columns, device=self.device) // width
        # Under activation ordering, each column names its group. -1 stands for the plain order.
        if "groups" in weight.parts and (named := self._read("groups", expert).flatten().long()).min() >= 0:
            groups, width = named, 1
        step = max(1, _VALUES_AT_ONCE // columns)
        for start, piece in zip(range(first_row, rows, step), result.split(step), strict=False):
            values = self._read("values", expert, slice(start, start + len(piece))).flatten(0, -2)
            blocks = torch.arange(start, start + len(piece), device=self.device) // height
            if weight.packing == "fp4":
                values = values.view(torch.int8)  # the type by which the library knows packed FP4
            else:
                values = (_unpacked(values, weight.bits)[:, :columns] if weight.packing == "int32" else values).float()
                values = values if zero_points is None else values - zero_points[blocks][:, groups]
                values = torch.nn.functional.pad(values, (0, -columns % width)) if columns % width else values
            piece.copy_(_scaled(values, scales[blocks][:, groups[::width]])[:, :columns])

    def _zero_points(self, expert: int | None, grid: torch.Size) -> Tensor | None:
        if "zero_points" not in self.weight.parts:
            return None
        stored = self._read("zero_points", expert)
        if stored.dtype == torch.int32 and stored.numel() < grid.numel():  # they are packed down the rows
            stored = _unpacked(stored.flatten(0, -2).T, self.weight.bits).T[: grid[0]]
        return stored.float().reshape(grid)

    def _read(self, role: str, expert: int | None, rows: slice | None = None) -> Tensor:
        """Reads a part: of joined experts only one expert's, unless they share it, and optionally only some rows."""
        name = self.weight.parts[role]
        stored = self.files[name].get_slice(name)
        is_own = expert is not None and stored.get_shape()[:1] == self.weight.shape[:1]
        region = ([slice(expert, (expert or 0) + 1)] if is_own else []) + ([rows] if rows else [])
        return (stored[tuple(region)] if region else self.files[name].get_tensor(name)).to(self.device)


def _as_float(scales: Tensor) -> Tensor:
    """Returns scales in float32. One that is stored as a byte, or as E8M0, is the exponent of a power of two."""
    if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        return scales.float()
    return (scales.view(torch.uint8).float() - _EXPONENT_BIAS).exp2()


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Returns the integers that compressed-tensors packs along the last axis: lowest bits first, and made unsigned."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & (2**bits - 1)).flatten(-2) - 2 ** (bits - 1)


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None).convert({"a.weight": values, "a.weight_scale_inv": scales})["a.weight"][0]
