"""The output layer and cross-entropy as one operation, so that the full logits never exist.

Tokens go through in chunks, and each chunk's gradients are taken while its logits are at hand.
That costs the same three GEMMs as the plain loss, and nothing is recomputed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from primus.kernels.catalog import chunk_rows


@dataclass(frozen=True)
class VocabShard:
    """Under tensor parallelism: the first token of this rank's rows, and who holds the others."""

    start: int
    group: dist.ProcessGroup


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    shard: VocabShard | None = None,
    compiled: bool = False,
    rows: int | None = None,
) -> Tensor:
    """The summed loss of `hidden @ weight.T` against `labels`, of which negative ones are ignored.

    With `shard`, the ranks' results add up to the loss, and so do their gradients of `hidden`.
    """
    device = hidden.device.type
    if torch.is_autocast_enabled(device):
        hidden, weight = (each.to(torch.get_autocast_dtype(device)) for each in (hidden, weight))
    rows = rows or chunk_rows(*weight.shape)
    with torch.autocast(device, enabled=False):
        return _LinearCrossEntropy.apply(
            hidden.flatten(0, -2), weight, labels.flatten(), shard, compiled, rows, torch.is_grad_enabled()
        )


def _log_sum_exp(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(1)


def _to_gradient(logits: Tensor, log_sum: Tensor, targets: Tensor, counts: Tensor) -> None:
    """Overwrites the logits with the loss's gradient: softmax, less one at the target."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    logits.copy_(((logits.float() - log_sum[:, None]).exp() - is_target.float()) * counts[:, None])


def _to_gradient_in_place(logits: Tensor, log_sum: Tensor, targets: Tensor, counts: Tensor) -> None:
    """The same without temporaries, which only a compiler would remove from the one above."""
    softmax = logits.float().sub_(log_sum.masked_fill(~counts, torch.inf)[:, None]).exp_()
    here = (targets >= 0) & (targets < logits.shape[1]) & counts
    softmax.scatter_add_(1, targets.clamp(0, logits.shape[1] - 1)[:, None], -here[:, None].float())
    logits.copy_(softmax)


@functools.cache
def _row_kernels(compiled: bool) -> tuple[Callable[..., Tensor], Callable[..., None]]:
    if compiled:
        return torch.compile(_log_sum_exp, dynamic=False), torch.compile(_to_gradient, dynamic=False)
    return _log_sum_exp, _to_gradient_in_place


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        shard: VocabShard | None,
        compiled: bool,
        rows: int,
        with_gradients: bool,
    ) -> Tensor:
        log_sum_exp, to_gradient = _row_kernels(compiled)
        vocab, ranks = weight.shape[0], shard.group.size() if shard else 1
        all_counts, all_targets = labels >= 0, labels - (shard.start if shard else 0)
        buffer = hidden.new_empty(min(rows, len(hidden)), vocab)
        loss = hidden.new_zeros((), dtype=torch.float32)
        if with_gradients:
            grad_hidden, grad_weight = torch.empty_like(hidden), torch.empty_like(weight, dtype=torch.float32)

        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            inputs, targets, counts = hidden[chunk], all_targets[chunk], all_counts[chunk]
            logits = torch.mm(inputs, weight.T, out=buffer[: len(inputs)])
            log_sum = log_sum_exp(logits)
            if shard:
                log_sums = log_sum.new_empty(ranks * len(log_sum))
                dist.all_gather_into_tensor(log_sums, log_sum, group=shard.group)
                log_sum = log_sums.view(ranks, -1).logsumexp(0)
            picked = logits.gather(1, targets.clamp(0, vocab - 1)[:, None])[:, 0].float()
            picked = picked * ((targets >= 0) & (targets < vocab))
            loss += ((log_sum / ranks - picked) * counts).sum()
            if not with_gradients:
                continue
            to_gradient(logits, log_sum, targets, counts)
            torch.mm(logits, weight, out=grad_hidden[chunk])
            if logits.dtype == grad_weight.dtype:
                grad_weight.addmm_(logits.T, inputs, beta=min(start, 1))
            else:
                (grad_weight.add_ if start else grad_weight.copy_)(logits.T @ inputs)

        if with_gradients:
            ctx.save_for_backward(grad_hidden, grad_weight.to(weight.dtype))
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.saved_tensors
        # A zero-bubble pipeline comes here twice. Otherwise a copy as large as the output layer can be saved.
        again = torch._C._autograd._get_current_graph_task_keep_graph()
        ctx.maybe_clear_saved_tensors()
        return *(each * grad_loss if again else each.mul_(grad_loss) for each in gradients), *[None] * 5
