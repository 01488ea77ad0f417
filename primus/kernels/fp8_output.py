"""The output layer's three GEMMs in FP8, which the fused loss uses with `precision.output`.

A few channels of a trained model's last hidden state are far larger than the rest, and their rounding errors would make
up most of the logits' error. So the logits' GEMM gets further columns, which multiply each operand's rounding error in
those channels by the other operand.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from primus.config.schema import RunConfig
from primus.kernels.chunk_kernel import chunk_kernel
from primus.kernels.fused.formats import GEMM_MULTIPLE, fp8_types, padded, scale_for

CORRECTED_CHANNELS = 64
"""The number of channels whose rounding errors are corrected. A GEMM's depth stays a multiple of 128."""
_GRADIENT_SCALE = 2.0**15
"""The logits' gradient lies between -1 and 1, so its scale is known beforehand. E5M2 then holds down to 5e-10."""


class OutputTypes(NamedTuple):
    """The FP8 types of the hidden states and the weight, and of the logits' gradient."""

    values: torch.dtype
    gradients: torch.dtype


class Operand(NamedTuple):
    """A matrix in FP8, with zeros up to the sizes that an FP8 GEMM takes."""

    matrix: Tensor
    inverse_scale: Tensor


def output_types(config: RunConfig) -> OutputTypes | None:
    """Returns the types that the run's output layer computes in, or None if it does not use FP8."""
    return OutputTypes(*fp8_types(config.hw.arch)) if config.precision.output else None


class Fp8Kernels:
    """The casts around the GEMMs. `chunk_loss(logits, labels)` returns a loss, and leaves a gradient in `logits`."""

    def __init__(
        self, types: OutputTypes, chunk_loss: Callable[..., Tensor], *, compiled: bool, any_rows: bool
    ) -> None:
        self._types, self._chunk_loss, self._compiled, self._any_rows = types, chunk_loss, compiled, any_rows

    def cast_weight(self, weight: Tensor, hidden: Tensor) -> tuple[Tensor, Operand]:
        """Returns the channels whose errors are corrected, which are the largest of `hidden`, and the cast weight."""
        channels = chunk_kernel(_largest_channels, self._compiled, int(self._any_rows))(hidden.detach())
        return channels, chunk_kernel(_cast_weight, self._compiled)(weight.detach(), channels, self._types.values)

    def cast_hidden(self, hidden: Tensor, channels: Tensor) -> Operand:
        kernel = chunk_kernel(_cast_hidden, self._compiled, int(self._any_rows))
        return kernel(hidden.detach(), channels, self._types.values)

    def loss(self, logits: Tensor, labels: Tensor, tokens: Tensor | None) -> tuple[Tensor, Operand, Tensor | None]:
        """Returns a chunk's loss, its logits' gradient in FP8, and the unrounded gradient of the logits of `tokens`."""
        kernel = chunk_kernel(_loss_and_gradient, self._compiled, 2 * self._any_rows)
        return kernel(logits, labels, self._chunk_loss, tokens, self._types.gradients)

    def transpose(self, operand: Operand, columns: int) -> Operand:
        """Returns the transpose of an operand's first `columns`, and of any further ones that a GEMM's sizes need.

        It is a kernel of its own, since one that goes along the rows would scatter single bytes.
        """
        matrix = operand.matrix[:, : padded(columns)]
        if matrix.device.type == "cpu":
            return operand._replace(matrix=matrix.T)
        return operand._replace(matrix=chunk_kernel(_transposed, self._compiled, int(self._any_rows))(matrix))


def multiply(left: Operand, right: Operand, dtype: torch.dtype) -> Tensor:
    """Returns `left @ right.T` in `dtype`, with their scales undone."""
    if left.matrix.device.type == "cpu":
        return (left.matrix @ right.matrix.T).mul_(left.inverse_scale * right.inverse_scale).to(dtype)
    return torch._scaled_mm(left.matrix, right.matrix.T, left.inverse_scale, right.inverse_scale, out_dtype=dtype)


def _largest_channels(hidden: Tensor) -> Tensor:
    return hidden.float().square().sum(0).topk(min(CORRECTED_CHANNELS, hidden.shape[1])).indices


def _cast_hidden(hidden: Tensor, channels: Tensor, dtype: torch.dtype) -> Operand:
    return _with_corrections(hidden, channels, dtype, errors_first=True)


def _cast_weight(weight: Tensor, channels: Tensor, dtype: torch.dtype) -> Operand:
    return _with_corrections(weight, channels, dtype, errors_first=False)


def _with_corrections(matrix: Tensor, channels: Tensor, dtype: torch.dtype, *, errors_first: bool) -> Operand:
    """Casts a matrix, and appends each of `channels` twice: its value, and its rounding error.

    The two operands have those in opposite orders, so that each error meets the other operand's value.
    """
    scale = scale_for(matrix.abs().amax(), dtype)
    values = matrix[:, channels].float() * scale
    errors = values - values.to(dtype).float()
    further = (errors, values) if errors_first else (values, errors)
    narrow = _narrowed(torch.cat([matrix.float() * scale, *further], 1), dtype)
    return Operand(narrow, scale.reciprocal())


def _loss_and_gradient(
    logits: Tensor, labels: Tensor, chunk_loss: Callable[..., Tensor], tokens: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Operand, Tensor | None]:
    gradient = logits.clone() if torch.compiler.is_compiling() else logits  # a compiled copy is never written out
    loss = chunk_loss(gradient, labels)
    of_tokens = None if tokens is None else gradient[:, tokens]
    narrow = _narrowed(gradient.mul_(_GRADIENT_SCALE), dtype)
    return loss, Operand(narrow, torch.full_like(loss, 1 / _GRADIENT_SCALE)), of_tokens


def _narrowed(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """Pads a matrix, and rounds it to FP8. On a CPU, which emulates the GEMMs, the rounded values are in float32."""
    rows, columns = (-size % GEMM_MULTIPLE for size in scaled.shape)
    narrow = (pad(scaled, (0, columns, 0, rows)) if rows or columns else scaled).to(dtype)
    return narrow.float() if scaled.device.type == "cpu" else narrow


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.T.contiguous()
