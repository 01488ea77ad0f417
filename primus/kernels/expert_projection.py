"""One projection of a layer's routed experts: their weights' grouped GEMM, and those of a LoRA beside it."""

from typing import NamedTuple

from torch import Tensor

from primus.kernels.grouped_mm import GroupedMm


class Projection(NamedTuple):
    """What this rank's experts multiply their rows by. Each tensor is `[experts, outputs, inputs]`."""

    weight: Tensor
    down: Tensor | None = None
    """A LoRA's A, with its scale in it."""
    up: Tensor | None = None
    """A LoRA's B."""


def project(multiply: GroupedMm, rows: Tensor, counts: Tensor, projection: Projection) -> Tensor:
    """Returns each row's product with its expert's matrix, in the type of the rows."""
    return project_together(multiply, rows, counts, projection)[0]


def project_together(multiply: GroupedMm, rows: Tensor, counts: Tensor, *projections: Projection) -> list[Tensor]:
    """Returns the outputs of the projections that share a LoRA's A, as a separate gate and up projection do."""
    outputs = [multiply(rows, each.weight.to(rows.dtype), counts) for each in projections]
    if (down := projections[0].down) is None:
        return outputs
    narrow, ups = multiply(rows, down.to(rows.dtype), counts), [each.up for each in projections if each.up is not None]
    return [out + multiply(narrow, up.to(rows.dtype), counts) for out, up in zip(outputs, ups, strict=True)]
