"""The output layer and cross-entropy as one operation, so that the full logits never exist.

Tokens go through in chunks, and each chunk's gradients are taken while its logits are at hand.
That costs the same three GEMMs as the plain loss, and nothing is recomputed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad
from torch.utils.checkpoint import checkpoint

from primus.kernels.catalog import FROZEN_CHUNK_ROWS, chunk_rows
from primus.kernels.chunk_kernel import chunk_kernel
from primus.kernels.fp8_output import Fp8Kernels, OutputTypes, multiply
from primus.kernels.fused.formats import GEMM_MULTIPLE, padded

_ALIGNMENT = 8


@dataclass(frozen=True)
class VocabShard:
    """A tensor-parallel rank's part of the vocabulary: its first token, and the ranks that hold all the parts."""

    start: int
    group: dist.ProcessGroup


class RowChanges(NamedTuple):
    """The values that are added to a few tokens' rows of a frozen table. Only those rows get a gradient."""

    tokens: Tensor
    values: Tensor

    def of_logits(self, hidden: Tensor) -> Tensor:
        """Returns what the changes add to their tokens' logits."""
        return linear(hidden, self.values.to(hidden.dtype))


def output_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None = None, changes: RowChanges | None = None
) -> Tensor:
    logits = linear(hidden, weight, bias)
    return logits.index_add_(-1, changes.tokens, changes.of_logits(hidden)) if changes else logits


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    shard: VocabShard | None = None,
    compiled: bool = False,
    rows: int | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    sparse: bool = False,
    changes: RowChanges | None = None,
    fp8: OutputTypes | None = None,
) -> Tensor:
    """Returns the summed cross-entropy of `hidden @ weight.T` against `labels`. Negative labels are ignored.

    With `shard`, the ranks' results add up to the loss, and so do their gradients of `hidden`.
    With `softcap`, the logits are `softcap * tanh(logits / softcap)`.
    With `sparse`, ignored tokens get no logits at all, at the cost of one wait for the device.
    With `changes`, their values are added to their rows of `weight`. They cannot be combined with `shard`.
    With `fp8`, the GEMMs are in those types, unless no gradient is taken.
    """
    hidden, labels = hidden.flatten(0, -2), labels.flatten()
    if sparse:
        counted = _counted(labels)
        hidden, labels = hidden[counted], labels[counted]
    added, tokens = (changes.of_logits(hidden), changes.tokens) if changes else (None, None)
    if bias is not None:  # it becomes a column of the weight, and the zeros keep the GEMMs' rows aligned
        hidden = torch.cat([hidden, hidden.new_ones(*hidden.shape[:-1], _ALIGNMENT)], -1)
        weight = torch.cat([weight, bias[:, None], weight.new_zeros(len(weight), _ALIGNMENT - 1)], -1)
    vocab, dim = weight.shape
    widened = dim * (4 // weight.itemsize if compiled else 1)
    rows = rows or (
        chunk_rows(vocab, widened) if weight.requires_grad or not hidden.requires_grad else FROZEN_CHUNK_ROWS
    )
    with_gradients = torch.is_grad_enabled()
    if fp8 and with_gradients:
        chunk_loss = functools.partial(_chunk_loss, with_gradient=True, shard=shard, softcap=softcap)
        kernels = Fp8Kernels(fp8, chunk_loss, compiled=compiled, any_rows=sparse)
        if missing := -len(labels) % GEMM_MULTIPLE:
            hidden, labels = pad(hidden, (0, 0, 0, missing)), pad(labels, (0, missing), value=-1)
            added = None if added is None else pad(added, (0, 0, 0, missing))
        return _Fp8CrossEntropy.apply(hidden, weight, added, tokens, labels, kernels, padded(rows), True)
    chunk_loss = functools.partial(chunk_kernel(_chunk_loss, compiled, 2 * sparse), shard=shard, softcap=softcap)
    return _LinearCrossEntropy.apply(hidden, weight, added, tokens, labels, chunk_loss, rows, with_gradients)


def label_log_probabilities(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    changes: RowChanges | None = None,
) -> Tensor:
    """Returns each label's log-probability, in the shape of `labels`. That of an ignored label is 0.

    Each one's gradient is known only in the backward pass, so that pass computes a chunk's logits again.
    """

    def of_chunk(chunk_hidden: Tensor, chunk_labels: Tensor) -> Tensor:
        logits = output_logits(chunk_hidden, weight, bias, changes).float()
        return -cross_entropy(
            softcap * torch.tanh(logits / softcap) if softcap else logits, chunk_labels, reduction="none"
        )

    counted = _counted(labels.flatten())
    chunks = zip(
        *(each[counted].split(FROZEN_CHUNK_ROWS) for each in (hidden.flatten(0, -2), labels.flatten())), strict=True
    )
    found = torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks])
    return found.new_zeros(labels.numel()).index_copy(0, counted, found).view_as(labels)


def _counted(labels: Tensor) -> Tensor:
    """Returns the indices of the labels that are not ignored.

    Enough ignored labels follow to align the GEMMs, so the result is never empty.
    """
    is_ignored = labels < 0
    count = max(len(labels) - int(is_ignored.sum()), 1)
    return is_ignored.byte().argsort(stable=True)[: count + -count % _ALIGNMENT]


def _chunk_loss(
    logits: Tensor, labels: Tensor, with_gradient: bool, *, shard: VocabShard | None, softcap: float | None
) -> Tensor:
    """Returns this rank's part of a chunk's summed loss. With `with_gradient`, the logits become their gradient."""
    vocab, counts, targets = logits.shape[1], labels >= 0, labels - (shard.start if shard else 0)
    gradient = logits
    if softcap:
        logits = softcap * torch.tanh(logits.float() / softcap)
        slope = 1 - (logits / softcap) ** 2
    log_sum = logits.float().logsumexp(1)
    if shard:
        log_sum = _over_shards(log_sum, shard.group)
    offset = log_sum.masked_fill(~counts, torch.inf)[:, None]
    if torch.compiler.is_compiling():  # with no gather or scatter, all this is one kernel
        is_target = torch.arange(vocab, device=logits.device) == targets[:, None]
        picked = torch.where(is_target, logits.float(), 0).sum(1)
        if with_gradient:
            gradient.copy_((logits.float() - offset).exp() - is_target.float())
    else:  # eager code gathers and scatters, to avoid temporaries as large as the logits
        is_here, places = (targets >= 0) & (targets < vocab), targets.clamp(0, vocab - 1)[:, None]
        picked = logits.gather(1, places)[:, 0].float() * is_here
        if with_gradient:
            gradient.copy_(logits.float().sub_(offset).exp_().scatter_add_(1, places, -is_here[:, None].float()))
    if softcap and with_gradient:
        gradient.mul_(slope)
    return ((log_sum / (shard.group.size() if shard else 1) - picked) * counts).sum()


@torch.compiler.disable
def _over_shards(log_sum: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Returns the log-sum-exp over the whole vocabulary, from that of each tensor-parallel rank's part."""
    log_sums = log_sum.new_empty(group.size() * len(log_sum))
    dist.all_gather_into_tensor(log_sums, log_sum, group=group)
    return log_sums.view(group.size(), -1).logsumexp(0)


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
    """Adds `left @ right` to `total`, or overwrites `total` with it if `is_first`."""
    beta = int(not is_first)
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif _adds_in_float32(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        (total.copy_ if is_first else total.add_)(left @ right)


@functools.cache
def _adds_in_float32(device: torch.device) -> bool:
    """Returns whether a BF16 GEMM can add to a float32 matrix. It cannot on a CPU, nor under some BLAS settings."""
    ones, total = torch.ones(16, 16, dtype=torch.bfloat16, device=device), torch.ones(16, 16, device=device)
    try:
        torch.addmm(total, ones.T, ones, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return bool((total == 17).all())


class _LinearCrossEntropy(torch.autograd.Function):
    """The chunked loss and its gradients. If `added` is given, it is added to the logits of `tokens`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        added: Tensor | None,
        tokens: Tensor,
        labels: Tensor,
        chunk_loss: Callable[..., Tensor],
        rows: int,
        with_gradients: bool,
    ) -> Tensor:
        buffer = hidden.new_empty(min(rows, len(hidden)), len(weight))
        grad_added = None if added is None else torch.empty_like(added)

        def loss_of(chunk: slice) -> tuple[Tensor, Tensor]:
            """Returns the chunk's loss, and the gradient of its logits."""
            logits = torch.mm(hidden[chunk], weight.T, out=buffer[: len(hidden[chunk])])
            if added is not None:
                logits.index_add_(1, tokens, added[chunk])
            loss = chunk_loss(logits, labels[chunk], with_gradients)
            if grad_added is not None:
                torch.index_select(logits, 1, tokens, out=grad_added[chunk])
            return loss, logits

        ctx.is_one_chunk = len(hidden) <= rows
        if ctx.is_one_chunk:  # nothing is added up, so the backward pass can scale the GEMMs' small operands
            ctx.save_for_backward(buffer, hidden, weight, grad_added)
            return loss_of(slice(None))[0]

        loss = hidden.new_zeros((), dtype=torch.float32)
        if with_gradients:
            grad_hidden = torch.empty_like(hidden)
            grad_weight = torch.empty_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
            ctx.save_for_backward(grad_hidden, grad_weight, grad_added)
        for start in range(0, len(hidden), rows):
            part, grad_logits = loss_of(chunk := slice(start, start + rows))
            loss += part
            if with_gradients:
                torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            if with_gradients and grad_weight is not None:
                _add_product(grad_weight, grad_logits.T, hidden[chunk], is_first=not start)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        *saved, grad_added = ctx.saved_tensors
        rest = None if grad_added is None else grad_added * grad_loss, *[None] * 5
        if ctx.is_one_chunk:
            grad_logits, hidden, weight = saved
            grad_weight = grad_logits.T @ (hidden * grad_loss) if ctx.needs_input_grad[1] else None
            return (grad_logits @ weight).mul_(grad_loss), grad_weight, *rest
        gradients = [each for each in saved if each is not None]
        # A zero-bubble pipeline runs this twice. Any other run scales the saved gradients in place, which spares
        # a copy as large as the output layer.
        again, dtype = torch._C._autograd._get_current_graph_task_keep_graph(), gradients[0].dtype
        ctx.maybe_clear_saved_tensors()
        into = (torch.empty_like(each, dtype=dtype) if again or each.dtype != dtype else each for each in gradients)
        scaled = [torch.mul(each, grad_loss, out=out) for each, out in zip(gradients, into, strict=True)]
        return *scaled, *[None] * (2 - len(scaled)), *rest


class _Fp8CrossEntropy(_LinearCrossEntropy):
    """The chunked loss with its GEMMs in FP8. The tokens, and those of a chunk, are a multiple of `GEMM_MULTIPLE`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, added: Tensor | None, *others: Any) -> Tensor:
        (tokens, labels, kernels, rows, _), (vocab, dim) = others, weight.shape
        channels, table = kernels.cast_weight(weight, hidden)
        transposed_table = kernels.transpose(table, dim)
        loss, grad_hidden = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
        grad_added, grad_weight = None if added is None else torch.empty_like(added), None
        for chunk in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
            states = kernels.cast_hidden(hidden[chunk], channels)
            logits = multiply(states, table, hidden.dtype)[:, :vocab]
            if added is not None:
                logits.index_add_(1, tokens, added[chunk])
            part, gradient, of_tokens = kernels.loss(logits, labels[chunk], tokens)
            del logits
            loss += part
            if grad_added is not None:
                grad_added[chunk] = of_tokens
            grad_hidden[chunk] = multiply(gradient, transposed_table, hidden.dtype)[:, :dim]
            if ctx.needs_input_grad[1]:  # an FP8 GEMM cannot add to its output
                dtype = torch.float32 if grad_weight is None and len(hidden) > rows else hidden.dtype
                gradient = kernels.transpose(gradient, vocab)
                product = multiply(gradient, kernels.transpose(states, dim), dtype)[:vocab, :dim]
                grad_weight = product.contiguous() if grad_weight is None else grad_weight.add_(product)
                del product
            del gradient
        ctx.is_one_chunk = False
        ctx.save_for_backward(grad_hidden, grad_weight, grad_added)
        return loss
