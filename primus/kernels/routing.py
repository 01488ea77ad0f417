"""Moves tokens to their experts' rows and back. Each move is a gather, and so is its gradient.

Autograd alone would make every gradient a zero-fill and an accumulating scatter. An index of -1 stands for no row,
and gathers zeros.
"""

from typing import Any

import torch
from torch import Tensor


def inverse(indices: Tensor, length: int) -> Tensor:
    """Returns the position in `indices` of each of `length` rows, or -1 for a row that is not there.

    `indices` may hold no index twice, and no -1.
    """
    places = torch.arange(len(indices), device=indices.device)
    return indices.new_full((length,), -1).scatter(0, indices, places)


def within_best_groups(scores: Tensor, groups: int, kept: int) -> Tensor:
    """Keeps each token's scores in the `kept` groups of experts with the highest single scores, as DeepSeek V2 does.

    The scores of all other groups become minus infinity.
    """
    grouped = scores.unflatten(1, (groups, -1))
    best = grouped.amax(2).topk(kept, sorted=False).indices
    is_dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
    return grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)


def by_expert(counts: Tensor, rows: int, alignment: int) -> tuple[Tensor, Tensor, int]:
    """Groups rows that come in runs of `counts[rank, expert]` by expert, and pads each group to the alignment.

    Returns each row's place, the groups' sizes, and a length that is enough whatever the counts are.
    """
    runs, sizes, length = counts.flatten(), counts.sum(0), rows
    if alignment > 1:  # not every kernel takes an empty group
        sizes = (sizes.clamp(min=1) + alignment - 1) // alignment * alignment
        length = (rows + alignment - 1) // alignment * alignment + counts.shape[1] * alignment
    starts = (sizes.cumsum(0) - sizes + counts.cumsum(0) - counts).flatten()
    ends, row = runs.cumsum(0), torch.arange(rows, device=counts.device)
    return row + (starts - ends + runs)[torch.searchsorted(ends, row, right=True)], sizes.int(), length


def sort(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns the positions of the flattened choices in the order of their experts, and how many each expert has."""
    flat = chosen.flatten()
    return flat.argsort(stable=True), flat.new_zeros(experts).scatter_add(0, flat, torch.ones_like(flat))


def arrange(choices: Tensor, counts: Tensor, shape: torch.Size, alignment: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Lays out the rows of sorted choices. Returns each expert's count, each row's choice, and each choice's row.

    `shape` is `[tokens, top_k]`. Rows that will be exchanged have no `alignment`, since their receiver pads them.
    """
    places = inverse(choices, shape.numel())
    if alignment is not None:
        padded, counts, length = by_expert(counts[None], len(choices), alignment)
        places = padded[places]
        choices = inverse(places, length)
    return counts, choices, places.view(shape)


def expert_of_each_row(counts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Returns the counts with any rows past the last group added to it, and then each row's expert.

    A grouped GEMM may leave such rows unwritten, which would spoil a sum over the rows.
    """
    counts = torch.cat([counts[:-1], rows - counts[:-1].sum(0, keepdim=True, dtype=counts.dtype)])
    return counts, torch.searchsorted(counts.cumsum(0), torch.arange(rows, device=counts.device), right=True)


def add_biases(rows: Tensor, biases: Tensor, experts: Tensor) -> Tensor:
    """Returns `rows + biases[experts]`. The biases' gradient is a GEMM, which adds in the same order every time."""
    return _AddBiases.apply(rows, biases.to(rows.dtype), experts)


def spread(rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
    """Returns `rows[sources]`. `places[i]` lists the positions that row `i` goes to, for the backward pass."""
    return _Spread.apply(rows, sources, places)


def combine(rows: Tensor, scores: Tensor, choices: Tensor, places: Tensor) -> Tensor:
    """Returns each token's sum of `rows[places[token]]`, weighted by its scores. `choices` is `places` inverted."""
    return _Combine.apply(rows, scores, choices, places)


def _gather(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.index_select(0, indices.clamp(min=0)).masked_fill_(indices[:, None] < 0, 0)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _gather(rows, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        first, *others = ctx.saved_tensors[0].unbind(1)
        total = _gather(grad, first)
        for places in others:
            total = total.float().add_(_gather(grad, places))
        return total.to(grad.dtype), None, None


class _AddBiases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, biases: Tensor, experts: Tensor) -> Tensor:
        ctx.save_for_backward(experts)
        ctx.count = len(biases)
        return rows + biases.index_select(0, experts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not ctx.needs_input_grad[1]:
            return grad, None, None
        is_own = torch.arange(ctx.count, device=grad.device)[:, None] == ctx.saved_tensors[0]
        return grad, is_own.to(grad.dtype) @ grad, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, scores: Tensor, choices: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, scores, choices, places)
        total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
        for choice, score in zip(places.unbind(1), scores.float().unbind(1), strict=True):
            total.addcmul_(_gather(rows, choice), score[:, None])
        return total.to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows, scores, choices, places = ctx.saved_tensors
        by_row = _gather(grad, choices // scores.shape[1])
        if torch.compiler.is_compiling():
            products = (by_row.float() * rows).sum(1, keepdim=True).to(scores.dtype)
        else:  # without a temporary as large as the rows
            products = torch.bmm(by_row[:, None], rows[:, :, None])[:, 0]
        grad_scores = _gather(products, places.flatten()).view_as(scores)
        return by_row.mul_(_gather(scores.reshape(-1, 1), choices)), grad_scores, None, None
