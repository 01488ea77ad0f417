"""Ulysses context parallelism: the differentiable exchange of a sample's tokens for a layer's heads or channels."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from primus.kernels.head_shares import HeadShares, head_shares

ULYSSES = "ulysses"
"""The attribute under which a module that mixes tokens finds its exchange. Without one, it has whole samples."""

_groups: dict[str, dist.ProcessGroup] = {}
"""The process groups by name, since an operator cannot take one as an argument."""


class Ulysses:
    """A rank has a part of the tokens, except where tokens mix: there it has all the tokens of a part of the heads.

    Every weight's gradient on a rank is a part of the whole, so the ranks' gradients must be summed. The tokens are
    every tensor's second dimension, and rank `n` has the `n`th run of them.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self.size, self.rank = mesh, mesh.size(), mesh.get_local_rank()
        self._name = mesh.get_group().group_name
        _groups[self._name] = mesh.get_group()

    def split(self, whole: Tensor) -> Tensor:
        """Returns this rank's tokens. A sample that does not divide is padded."""
        return self._padded(whole).chunk(self.size, 1)[self.rank]

    def join(self, mine: Tensor, tokens: int) -> Tensor:
        """Gathers the first `tokens` of all ranks' tokens, for a loss that every rank then computes alike."""
        return DTensor.from_local(mine, self._mesh, [Shard(1)], run_check=False).full_tensor()[:, :tokens]

    def gather(self, mine: Tensor) -> Tensor:
        """Gathers all ranks' tokens, for a layer of whose output each rank keeps a different part."""
        return self._exchange(mine.expand(self.size, *mine.shape)).movedim(0, 1).flatten(1, 2)

    def total(self, part: Tensor) -> Tensor:
        """Sums the ranks' parts, for a loss that every rank then computes alike."""
        return _Total.apply(part, _groups[self._name])

    def to_heads(self, mine: Tensor, tokens: int) -> Tensor:
        """Turns `[batch, tokens / ranks, heads, ...]` into `[batch, tokens, heads / ranks, ...]`, without padding."""
        return self._to_heads([mine])[0][:, :tokens]

    def to_tokens(self, mine: Tensor) -> Tensor:
        """Undoes `to_heads`."""
        received = self._exchange(self._padded(mine).unflatten(1, (self.size, -1)).movedim(1, 0))
        return received.movedim(0, 2).flatten(2, 3)

    def by_heads(
        self, mix: Callable[..., Tensor], by_token: Sequence[Tensor], by_head: Sequence[Tensor | None] = ()
    ) -> Tensor:
        """Returns this rank's tokens of `mix(*by_token, *by_head)`, a function of whole samples, head by head.

        The tensors of `by_token` are `[batch, own tokens, heads, ...]`, as the result is. Some may have a smaller
        number of heads, each of which serves a run of the others, as keys do. Those of `by_head` are `[heads, ...]`.
        `mix` must take the numbers of heads from its arguments. Channels count as heads, and any number works.
        """
        counts = [operator.index(each.shape[2]) for each in by_token]
        heads, groups = max(counts), min(counts)
        shares = HeadShares(*_shares(heads, groups, self.size))
        whole = self._to_heads([_laid_out(each, 2, heads, groups, shares) for each in by_token])
        own = [
            None if each is None else _laid_out(each, 0, heads, groups, shares).chunk(self.size)[self.rank]
            for each in by_head
        ]
        mixed = self.to_tokens(mix(*whole, *own))
        if mixed.shape[2] == heads:
            return mixed
        return mixed.unflatten(2, (shares.groups, -1))[:, :, :groups, : heads // groups].flatten(2, 3)

    def _to_heads(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Exchanges the tensors, in one collective for each of their types."""
        whole = list(tensors)
        for dtype in dict.fromkeys(each.dtype for each in tensors):
            places = [place for place, each in enumerate(tensors) if each.dtype == dtype]
            parts = [tensors[place].flatten(2).unflatten(2, (self.size, -1)).movedim(2, 0) for place in places]
            received = self._exchange(torch.cat(parts, 3)).movedim(0, 1).flatten(1, 2)
            for place, flat in zip(places, received.split([each.shape[3] for each in parts], 2), strict=True):
                whole[place] = flat.unflatten(2, (-1, *tensors[place].shape[3:]))
        return whole

    def _exchange(self, parts: Tensor) -> Tensor:
        return exchange(parts.contiguous(), self._name)

    def _padded(self, tensor: Tensor) -> Tensor:
        return _with_zeros(tensor, 1, -tensor.shape[1] % self.size)


def mixed_by_heads(
    module: Any, mix: Callable[..., Tensor], by_token: Sequence[Tensor], by_head: Sequence[Tensor | None] = ()
) -> Tensor:
    """Returns `mix(*by_token, *by_head)`, through `Ulysses.by_heads` if the module has only a part of the tokens."""
    ulysses = getattr(module, ULYSSES, None)
    return mix(*by_token, *by_head) if ulysses is None else ulysses.by_heads(mix, by_token, by_head)


@torch.compiler.assume_constant_result
def _shares(heads: int, groups: int, ranks: int) -> tuple[int, ...]:
    return tuple(head_shares(heads, groups, ranks))


def _laid_out(tensor: Tensor, dim: int, heads: int, groups: int, shares: HeadShares) -> Tensor:
    """Pads or repeats the heads along `dim`, so that the ranks get equally many and every head gets its group."""
    grouped = _with_zeros(tensor.unflatten(dim, (groups, -1)), dim, shares.groups - groups)
    if tensor.shape[dim] == heads:
        grouped = _with_zeros(grouped, dim + 1, shares.group_size - heads // groups)
    else:
        grouped = grouped.expand(*grouped.shape[: dim + 1], shares.copies, *grouped.shape[dim + 2 :])
    return grouped.flatten(dim, dim + 1)


def _with_zeros(tensor: Tensor, dim: int, missing: int) -> Tensor:
    if not missing:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(*tensor.shape[:dim], missing, *tensor.shape[dim + 1 :])], dim)


@torch.library.custom_op("primus::exchange", mutates_args=())
def exchange(parts: Tensor, group: str) -> Tensor:
    """Sends `parts[n]` to rank `n` of the group, and returns what each rank has sent to this one.

    As an operator of its own, a checkpointing policy can keep its result. Compiled code would also wait for one of
    torch's functional collectives with the interpreter's lock held, which gloo can need in order to finish.
    """
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=_groups[group])
    return received


def _keep_group(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group = inputs[1]


exchange.register_fake(lambda parts, _: parts.new_empty(parts.shape))
exchange.register_autograd(lambda ctx, grad: (exchange(grad.contiguous(), ctx.group), None), setup_context=_keep_group)
EXCHANGE_OP = torch.ops.primus.exchange.default


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        dist.all_reduce(total := part.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
