"""A linear layer whose three GEMMs are in MXFP4, by Primus-Turbo's recipe: on its kernels, or emulated.

A weight is scaled in squares of 32 by 32, so that both passes see the same weight. The two operands of the weight's
gradient are rotated by a 16-point Hadamard matrix before they are rounded, which spreads out a token's outliers.
"""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from primus.kernels import turbo_ops as ops
from primus.kernels.benchmark import time_kernels
from primus.kernels.checks import FastPath
from primus.kernels.comparison import Compute
from primus.kernels.mxfp4_emulation import rounded
from primus.kernels.turbo import Gemm
from primus.kernels.turbo_ops import MX_BLOCK

Operand = list[Tensor]
"""A matrix in MXFP4, in whatever form its kernels keep it."""


class Kernels(NamedTuple):
    """The cast and the GEMM, on `aiter`, on `hipblaslt` or `emulated`. They take BF16 and return it."""

    name: str

    def cast(self, x: Tensor, role: str, *, with_transpose: bool) -> tuple[Operand, Operand]:
        """Casts an `input`, a `weight` or a `gradient`, and in the same pass its transpose, which is else empty."""
        if self.name != "emulated":
            parts = ops.mxfp4_cast(x, role, with_transpose, self.name == "aiter")
            return parts[:2], parts[2:]
        by_rows = rounded(x, "squares" if role == "weight" else "rows")
        if not with_transpose:
            return [by_rows], []
        return [by_rows], [(by_rows if role == "weight" else rounded(x, "rotated_columns")).T]

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        """Returns `a` times the transpose of `b`."""
        if self.name == "emulated":
            return (a[0] @ b[0].T).bfloat16()
        return ops.mxfp4_mm(*a, *b, self.name == "aiter")


@functools.cache
def linear(*, emulated: bool) -> Gemm:
    """Returns the GEMM of a linear layer, which takes any number of `rows`, and a `weight` in blocks of 32.

    Turbo promises nothing of its kernels' signatures and layouts, so this calls each way until one computes correctly.
    The first is AITER's GEMM on operands that the cast has laid out for it, which AMD's own recipes require.
    """
    if emulated:
        return Gemm(functools.partial(_multiply, Kernels("emulated")), breaks_graph=False)
    ways = {
        "AITER's GEMM": Gemm(functools.partial(_multiply, Kernels("aiter")), breaks_graph=False),
        "hipBLASLt's GEMM": Gemm(functools.partial(_multiply, Kernels("hipblaslt")), breaks_graph=False),
        "Turbo's public function": Gemm(torch.compiler.disable(_public), breaks_graph=True),
    }
    misfits: list[str] = []
    for name, gemm in ways.items():
        if problem := _problem(gemm.multiply):
            misfits.append(f"With {name}, {problem}.")
            continue
        if misfits:
            warnings.warn(f"MXFP4 goes through {name}, which is slower. {' '.join(misfits)}", stacklevel=1)
        return gemm
    return ways["hipBLASLt's GEMM"]  # the start-up check then names the layer and the rank


def exact_operands(tokens: int, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns an input, a weight like `weight` and an output's gradient, on which MXFP4 rounds nothing.

    All are powers of two, within a factor of 8 in any block. A column of the input or the gradient has one value in
    each 16 tokens, which the rotation turns into 16 of equal size. So a misplaced scale or rotation is the only error.
    """
    generator = torch.Generator(weight.device)
    draw = functools.partial(torch.randint, device=weight.device, generator=generator, dtype=torch.int8)

    def powers(rows: int, columns: int) -> Tensor:
        by_block = draw(-3, 1, (-(-rows // MX_BLOCK), 1, columns // MX_BLOCK, 1)).expand(-1, MX_BLOCK, -1, MX_BLOCK)
        exponents = by_block.reshape(-1, columns)[:rows] + draw(-1, 1, (rows, 1)) + draw(-2, 1, (rows, columns))
        return exponents.to(weight.dtype).exp2_().mul_(draw(0, 2, (rows, columns)).mul_(2).sub_(1))

    def one_in_16(columns: int) -> Tensor:
        places = torch.arange(tokens, device=weight.device)
        return powers(tokens, columns).mul_(
            draw(0, 16, (-(-tokens // 16), columns))[places // 16] == places[:, None] % 16
        )

    return one_in_16(weight.shape[1]), powers(*weight.shape), one_in_16(weight.shape[0])


def with_gradient(gradient: Tensor, compute: Compute) -> Compute:
    """Returns `compute`, with a backward pass that starts from `gradient` whatever it is given."""

    def run(*inputs: Tensor) -> Tensor:
        out = compute(*inputs)
        out.register_hook(lambda _: gradient)
        return out

    return run


def on_exact_operands(layers: Iterable[FastPath]) -> Iterator[FastPath]:
    """Gives the layers' start-up checks operands that MXFP4 holds exactly. It would round those of FP8's checks."""
    for path in layers:
        weight = path.weights["weight"]
        rows, weight.data, gradient = exact_operands(len(path.inputs[0]), weight)
        compute, reference = (with_gradient(gradient, each) for each in (path.compute, path.reference))
        yield dataclasses.replace(path, compute=compute, reference=reference, inputs=[rows])


def _problem(multiply: Compute) -> str | None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with device, torch.enable_grad():  # a model is built on the meta device
        *inputs, gradient = exact_operands(250, torch.empty(320, 448, dtype=torch.bfloat16))  # all three get padded
        reference = with_gradient(gradient, torch.nn.functional.linear)
        return time_kernels([""], lambda _: with_gradient(gradient, multiply), reference, inputs)[""].problem


def _public(rows: Tensor, weight: Tensor) -> Tensor:
    from primus_turbo.pytorch.ops import gemm_fp4

    return gemm_fp4(_in_blocks(rows).contiguous(), weight, trans_b=True, out_dtype=rows.dtype)[: len(rows)]


def _multiply(kernels: Kernels, rows: Tensor, weight: Tensor) -> Tensor:
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in (rows, weight)]
    return _Linear.apply(_in_blocks(rows), weight, kernels, *wanted)[: rows.shape[0]]


def _in_blocks(rows: Tensor) -> Tensor:
    """Pads the rows with zeros to whole blocks, as a batch of conversations or a step of generation needs."""
    return pad(rows, (0, 0, 0, -rows.shape[0] % MX_BLOCK)) if rows.shape[0] % MX_BLOCK else rows


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, kernels: Kernels, for_rows: bool, for_weight: bool) -> Tensor:
        x, x_transposed = kernels.cast(rows, "input", with_transpose=for_weight)
        w, w_transposed = kernels.cast(weight, "weight", with_transpose=for_rows)
        ctx.save_for_backward(*x_transposed, *w_transposed)
        ctx.kernels, ctx.input_parts = kernels, len(x_transposed)
        return kernels.multiply(x, w)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        saved, kernels = list(ctx.saved_tensors), ctx.kernels
        x_transposed, w_transposed = saved[: ctx.input_parts], saved[ctx.input_parts :]
        grad, grad_transposed = kernels.cast(grad_out, "gradient", with_transpose=bool(x_transposed))
        grad_rows = kernels.multiply(grad, w_transposed) if w_transposed else None
        grad_weight = kernels.multiply(grad_transposed, x_transposed) if x_transposed else None
        return grad_rows, grad_weight, None, None, None
