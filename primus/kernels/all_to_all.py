"""Expert parallelism by all-to-all: each routed row travels to its expert's rank, and the expert's output returns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed._functional_collectives import (
    AsyncCollectiveTensor,
    all_to_all_single,
    all_to_all_single_autograd,
)

from primus.kernels.routing import by_expert, inverse, spread


class RoundTrip:
    """One layer's exchange of rows in one forward pass."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group

    def send(self, rows: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Sends rows that are sorted by expert. Returns the rows that arrive, and their counts by sender and expert.

        Reading the all-to-all's sizes makes the host wait for the device.
        """
        received = finished(all_to_all_single(counts, None, None, self._group))
        self._sent, self._received = torch.stack([counts, received]).view(2, self._group.size(), -1).sum(2).tolist()
        return finished(all_to_all_single_autograd(rows, self._received, self._sent, self._group)), received

    def send_back(self, rows: Tensor) -> Tensor:
        """Starts to return the experts' outputs. Pass the result to `finished` before compiled code reads it."""
        return all_to_all_single_autograd(rows, self._sent, self._received, self._group)


def on_received_rows(
    compute: Callable[..., Tensor], rows: Tensor, counts: Tensor, *weights: Any, is_compiled: bool
) -> Tensor:
    """Returns `compute(rows, counts, *weights)` for what `RoundTrip.send` returned, however few rows arrived."""
    if len(rows) < 2:  # there would be nothing to gather from, and the compiler treats these sizes apart
        padded = torch.nn.functional.pad(rows, (0, 0, 0, 2)), torch.cat([counts[:-1], counts[-1:] + 2])
        return on_received_rows(compute, *padded, *weights, is_compiled=is_compiled)[:-2]
    if is_compiled:
        torch._dynamo.mark_dynamic(rows, 0)  # the number of rows changes with each step
    return compute(rows, counts, *weights)


def grouped_by_expert(
    compute: Callable[[Tensor, Tensor], Tensor], rows: Tensor, counts: Tensor, alignment: int
) -> Tensor:
    """Calls `compute(rows, sizes)` on received rows, grouped by expert and padded, and restores their order.

    `counts` is `[senders, experts]`.
    """
    places, sizes, length = by_expert(counts, rows.shape[0], alignment)
    sources = inverse(places, length)
    return spread(compute(spread(rows, sources, places[:, None]), sizes), places, sources[:, None])


def finished(tensor: Tensor) -> Tensor:
    """Waits for the collective that makes the tensor, outside compiled code.

    Compiled code would wait with the interpreter's lock held, which gloo can need in order to finish.
    """
    return _Wait.apply(tensor) if isinstance(tensor, AsyncCollectiveTensor) else tensor


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: AsyncCollectiveTensor) -> Tensor:
        return tensor.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
