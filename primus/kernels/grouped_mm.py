"""Grouped GEMMs, which multiply each expert's rows by that expert's matrix, behind one interface.

`rows` is `[tokens, inputs]`, sorted by expert and perhaps followed by zero padding; `weights` is
`[experts, outputs, inputs]`; `counts` says how many rows each expert has. The padding's output is unspecified.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primus.config.schema import RunConfig
from primus.kernels import turbo
from primus.kernels.comparison import powers_of_two

GroupedMm = Callable[[Tensor, Tensor, Tensor], Tensor]
PADDING_ROWS = 16
"""The multiple to which each expert's rows are padded for torchao's FP8 kernel. Primus-Turbo's need none."""


def grouped_mm_kernel(name: str, scaling: str | None = None) -> GroupedMm:
    """Returns the named grouped GEMM. Call this outside compiled code.

    `scaling` is the run's `precision.scaling`, which only `turbo_fp8` uses.
    """
    if name.startswith("turbo"):
        return turbo.grouped(scaling if name == "turbo_fp8" else None).multiply
    return {"loop": _loop, "torch": _torch}[name]


def swiglu(multiply: GroupedMm, rows: Tensor, counts: Tensor, w1: Tensor, w2: Tensor, w3: Tensor) -> Tensor:
    """Returns the outputs of experts whose gate, down and up projections are `w1`, `w2` and `w3`."""
    return multiply(torch.nn.functional.silu(multiply(rows, w1, counts)) * multiply(rows, w3, counts), w2, counts)


def expert_inputs(config: RunConfig, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Returns rows, weights and counts for a kernel benchmark at the run's shapes.

    The experts' groups are uneven and one of them is empty, as they can be after routing.
    """
    model, layout, train = config.model, config.parallelism, config.train
    experts = model.moe.n_experts // layout.ep
    tokens = (1 if layout.pp > 1 else train.local_batch_size) * train.seq_len // layout.cp * model.moe.top_k
    blocks = max(1, tokens // experts // PADDING_ROWS)
    sizes = [PADDING_ROWS * blocks * load for load in ([2, 0] + [1] * experts)[:experts]]
    width, dtype = (model.moe.ffn_dim // (layout.tp if layout.ep == 1 else 1), getattr(torch, config.precision.dtype))
    generator = torch.Generator(device)
    rows, weights = (
        powers_of_two(torch.empty(shape, dtype=dtype, device=device), generator)
        for shape in ((sum(sizes), model.dim), (experts, width, model.dim))
    )
    return rows, weights, torch.tensor(sizes, dtype=torch.int32, device=device)


def _torch(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch._grouped_mm(rows, weights.transpose(-2, -1), offs=counts.cumsum(0, dtype=torch.int32))


def _loop(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Wraps the operator in a function, since a model that held the operator itself could not be deep-copied."""
    return _products(rows, weights, counts)


# These two functions read the counts on the host. As operators with known shapes, they can still sit inside a
# compiled block. Autograd alone would also pad each expert's gradient to the size of all experts, and add those up.
@torch.library.custom_op("primus::expert_products", mutates_args=())
def _products(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    out, sizes = rows.new_empty(len(rows), weights.shape[1]), _split_sizes(rows, counts)
    for expert_rows, weight, into in zip(rows.split(sizes), weights, out.split(sizes), strict=False):
        torch.mm(expert_rows, weight.T, out=into)
    out[len(rows) - sizes[-1] :].zero_()
    return out


@torch.library.custom_op("primus::expert_gradients", mutates_args=())
def _gradients(grad_out: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
    out, sizes = rows.new_empty(len(counts), grad_out.shape[1], rows.shape[1]), _split_sizes(rows, counts)
    for gradient, expert_rows, into in zip(grad_out.split(sizes), rows.split(sizes), out, strict=False):
        torch.mm(gradient.T, expert_rows, out=into)
    return out


def _split_sizes(rows: Tensor, counts: Tensor) -> list[int]:
    """Returns the number of each expert's rows, and then the number of padding rows."""
    sizes = counts.tolist()
    return [*sizes, len(rows) - sum(sizes)]


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    rows, weights, counts = inputs
    ctx.save_for_backward(rows if weights.requires_grad else None, weights, counts)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor | None, None]:
    rows, weights, counts = ctx.saved_tensors
    grad_rows = _products(grad_out, weights.mT, counts)
    if rows is None:
        return grad_rows, None, None
    if weights.mT.is_contiguous():  # a gradient in another layout than its weight would be copied
        return grad_rows, _gradients(rows, grad_out, counts).mT, None
    return grad_rows, _gradients(grad_out, rows, counts), None


_products.register_autograd(_backward, setup_context=_keep)
_products.register_fake(lambda rows, weights, counts: rows.new_empty(rows.shape[0], weights.shape[1]))
_gradients.register_fake(lambda grad_out, rows, counts: rows.new_empty(len(counts), grad_out.shape[1], rows.shape[1]))
