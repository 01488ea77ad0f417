"""Compares two computations by their outputs and gradients. Kernel benchmarks and start-up checks both use it."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
"""The largest `relative_error` that rounding explains, by type. BF16's own rounding makes about 0.005."""

Compute = Callable[..., Tensor]


def forward_and_backward(compute: Compute, inputs: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> list[Tensor]:
    """Runs both passes, and returns the output, the inputs' gradients and the weights' gradients, in that order."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = compute(*leaves)
    out.backward(_upstream(out.shape, out.dtype, out.device))  # Transformer Engine and checkpointing expect this call
    results = [
        out.detach(),
        *(torch.zeros_like(each) if each.grad is None else each.grad for each in (*leaves, *weights)),
    ]
    for weight in weights:
        weight.grad = None
    return results


def relative_error(got: Tensor, wanted: Tensor) -> float:
    """Returns the norm of the difference, divided by the norm of `wanted`."""
    difference, size = (torch.linalg.vector_norm(each, dtype=torch.float32) for each in (got - wanted, wanted))
    return (difference / size.clamp(min=1e-30)).item()


def powers_of_two(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Returns random values that every kind of FP8 holds exactly, whether it is scaled by tensor, row or block.

    Rows and columns differ in magnitude, so a scale that is applied to the wrong row or column changes the result.
    """
    options = {"dtype": like.dtype, "device": like.device, "generator": generator}
    *_, rows, columns = like.shape
    draw: Callable[..., Tensor] = functools.partial(torch.randint, **options)
    exponents = draw(-2, 1, like.shape) + draw(-1, 2, (rows, 1)) + draw(-1, 2, (columns,))
    return exponents.exp2_() * draw(0, 2, like.shape).mul_(2).sub_(1)


def _upstream(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the gradient that a backward pass starts from. It is the same in every call."""
    return powers_of_two(torch.empty(shape, dtype=dtype, device=device), torch.Generator(device))


def first_line(error: Exception) -> str:
    """Returns the error's type and the start of its text, to be quoted in a message."""
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:200]
