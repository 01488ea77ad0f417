"""Muon over sharded weights, with the arithmetic of `torch.optim.Muon`, which takes only whole matrices.

A rank knows its shards as blocks of whole matrices, as a distributed checkpoint does, so any layout will do. Each
matrix has one owner among the ranks that hold it. In a round, one all-to-all brings every owner the updates of a few
matrices, and a second returns them orthogonalised.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from primus.costs.optimizer import NEWTON_SCHULZ_STEPS, ROUND_ELEMENTS, stack_depth
from primus.training.optim.bf16_state import dithered
from primus.training.tensors import local_gradient, local_shard

_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_EPS = 1e-7
_ADAMW_RMS = 0.2
"""An update is scaled to about the RMS of AdamW's, as with torch's `adjust_lr_fn="match_rms_adamw"`."""


class Stack(NamedTuple):
    """One whole matrix, or the matrices of several experts. It is the same on every rank."""

    name: str
    first: int
    shape: tuple[int, int, int]


class Block(NamedTuple):
    """The same rectangle of each of a stack's matrices."""

    stack: Stack
    corner: tuple[int, int]
    shape: tuple[int, int, int]

    def within(self, whole: Tensor) -> Tensor:
        return whole.narrow(1, self.corner[0], self.shape[1]).narrow(2, self.corner[1], self.shape[2])


class _Place(NamedTuple):
    """Where a block lies in this rank's shard of a weight. It lies alike in the gradient and in the momentum."""

    weight: Tensor
    offset: int
    strides: tuple[int, ...]


class _Round(NamedTuple):
    """What one rank does in a round of exchanges. Each list of lists is indexed by the other rank."""

    owned: list[Stack]
    """The stacks that this rank orthogonalises."""
    sent: list[list[Block]]
    """The blocks that this rank sends to their owners."""
    received: list[list[Block]]
    """The blocks that this rank needs from the others, to complete the stacks that it owns."""
    returned: list[list[Block]]
    """The blocks of its stacks that this rank sends back orthogonalised."""
    applied: list[list[Block]]
    """The blocks that this rank holds of the round's stacks, and updates when their owners return them."""


def orthogonalise(stack: Tensor) -> Tensor:
    """Returns the stack's matrices orthogonalised by Newton-Schulz iterations in BF16. It overwrites its input."""
    (a, b, c), is_tall = _COEFFICIENTS, stack.shape[1] > stack.shape[2]
    x = stack.mT if is_tall else stack
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=_EPS))
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        gram = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, gram, x, beta=a)
    return x.mT if is_tall else x


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        matrices: Mapping[Tensor, Mapping[str, Tensor]],
        group: dist.ProcessGroup | None,
        device: torch.device,
        *,
        replicated: bool,
        mirrored: bool,
        **defaults: Any,
    ) -> None:
        """Plans the rounds of exchanges. All ranks call it together.

        `matrices` has views of each weight, by names that are the same on all ranks. The ranks of `group` hold all of
        each matrix between them, or if `replicated` each holds all of it. `mirrored` is for `task=measure`, in which
        one rank stands for all.
        """
        super().__init__([{"params": list(matrices)}], defaults)
        self._group, self._device, self._replicated = group, device, replicated
        self._gradients: dict[Tensor, Tensor] = {}
        self._places = {
            block: place
            for weight, views in matrices.items()
            for name, matrix in views.items()
            for block, place in _blocks(weight, name, matrix)
        }
        is_shared = {block: replicated or block.shape != block.stack.shape for block in self._places}
        self._alone = [block for block in self._places if not is_shared[block]]
        held = [list(filter(is_shared.get, self._places))] * (group.size() if group else 1)
        if mirrored:
            held = _as_if_held(held[0], len(held), replicated=replicated)
        elif group:
            dist.all_gather_object(held, held[0], group=group)
        self._rounds = _schedule(held, group.rank() if group else 0)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        weights = self.param_groups[0]["params"]
        self._gradients = {weight: local_gradient(weight) for weight in weights if weight.grad is not None}
        if weights and not self._gradients:  # no rank used this model in this step
            return
        if self._gradients:
            torch._foreach_add_([self.state[weight]["step"] for weight in self._gradients], 1)
        for block in self._alone:
            self._apply(block, orthogonalise(self._advance(block).bfloat16()))
        for each in self._rounds:
            self._run_round(each)
        self._gradients = {}

    def _run_round(self, plan: _Round) -> None:
        """Updates one round's stacks. The stages are separate methods, so that each frees its buffer for the next."""
        stacks = {} if self._replicated else self._assemble(plan)
        self._add_own_blocks(plan, stacks)
        for stack in stacks:
            stacks[stack] = orthogonalise(stacks[stack])
        outgoing = self._pack(plan.returned, lambda block: block.within(stacks[block.stack]))
        stacks.clear()
        for block, update in self._exchange(outgoing, plan.returned, plan.applied):
            self._apply(block, update)

    def _assemble(self, plan: _Round) -> dict[Stack, Tensor]:
        arrived = self._exchange(self._pack(plan.sent, self._advance), plan.sent, plan.received)
        stacks = {each: torch.zeros(each.shape, dtype=torch.bfloat16, device=self._device) for each in plan.owned}
        for block, update in arrived:
            block.within(stacks[block.stack]).copy_(update)
        return stacks

    def _add_own_blocks(self, plan: _Round, stacks: dict[Stack, Tensor]) -> None:
        """Advances the momentum of the blocks that were not sent, and puts those of this rank's stacks in place."""
        for sent, held in zip(plan.sent, plan.applied, strict=True):
            for block in (block for block in held if block not in sent):
                if block.stack not in plan.owned:
                    self._advance(block)
                elif self._replicated:
                    stacks[block.stack] = self._advance(block).bfloat16()
                else:
                    block.within(stacks[block.stack]).copy_(self._advance(block))

    def _advance(self, block: Block) -> Tensor:
        """Advances the block's momentum, and returns Nesterov's update."""
        weight, beta = self._places[block].weight, self.defaults["momentum"]
        if weight not in self._gradients:
            return torch.zeros(block.shape, device=self._device)
        state = self.state[weight]
        gradient, kept = self._view(block, self._gradients[weight]), self._view(block, state["momentum_buffer"])
        momentum = kept.float().lerp_(gradient, 1 - beta)
        if kept.dtype != momentum.dtype:
            kept.copy_(dithered(momentum, state["step"]))
        return gradient.lerp(momentum, beta)

    def _apply(self, block: Block, update: Tensor) -> None:
        if (weight := self._places[block].weight) in self._gradients:
            lr, decay = self.param_groups[0]["lr"], self.defaults["weight_decay"]
            scale = _ADAMW_RMS * math.sqrt(max(block.stack.shape[1:]))
            self._view(block, weight).mul_(1 - lr * decay).add_(update, alpha=-lr * scale)

    def _view(self, block: Block, tensor: Tensor) -> Tensor:
        """Returns the block's part of a tensor. The view is never kept, since FSDP moves a shard when it pads it."""
        shard, place = local_shard(tensor), self._places[block]
        return shard.as_strided(block.shape, place.strides, shard.storage_offset() + place.offset)

    def _pack(self, blocks: list[list[Block]], values: Callable[[Block], Tensor]) -> Tensor:
        buffer = torch.empty(sum(map(_elements, blocks)), dtype=torch.bfloat16, device=self._device)
        for block, part in _parts(buffer, blocks):
            part.copy_(values(block))
        return buffer

    def _exchange(
        self, outgoing: Tensor, sent: list[list[Block]], received: list[list[Block]]
    ) -> Iterator[tuple[Block, Tensor]]:
        if not self._group:  # a lone rank has rounds if a weight interleaves the rows of several matrices
            return _parts(outgoing, received)
        sizes = [*map(_elements, received)]
        incoming = outgoing.new_empty(sum(sizes))
        dist.all_to_all_single(incoming, outgoing, sizes, [*map(_elements, sent)], self._group)
        return _parts(incoming, received)


def _elements(blocks: Iterable[Block]) -> int:
    return sum(math.prod(block.shape) for block in blocks)


def _parts(buffer: Tensor, by_rank: Sequence[Sequence[Block]]) -> Iterator[tuple[Block, Tensor]]:
    start = 0
    for block in (block for blocks in by_rank for block in blocks):
        yield block, buffer[start : (start := start + math.prod(block.shape))].view(block.shape)


def _blocks(weight: Tensor, name: str, matrix: Any) -> Iterator[tuple[Block, _Place]]:
    """Yields this rank's blocks of a matrix or a stack of matrices, which is a view of `weight`."""
    views = {(0,) * matrix.ndim: matrix}
    if hasattr(matrix, "__create_chunk_list__"):
        corners = [chunk.offsets for chunk in matrix.__create_chunk_list__()]
        views = {tuple(at): matrix.__get_tensor_shard__(MetadataIndex(name, at)) for at in corners}
    rows, columns = matrix.shape[-2:]
    for at, view in views.items():
        first, depth = at[0] if view.ndim == 3 else 0, stack_depth(rows, columns)
        for index, part in enumerate((view if view.ndim == 3 else view[None]).split(depth) if view.numel() else ()):
            stack = Stack(name, first + index * depth, (len(part), rows, columns))
            offset = part.storage_offset() - local_shard(weight).storage_offset()
            yield Block(stack, (at[-2], at[-1]), tuple(part.shape)), _Place(weight, offset, part.stride())


def _schedule(held: Sequence[Sequence[Block]], rank: int) -> list[_Round]:
    """Returns this rank's rounds, given all ranks' blocks. Stacks go, costliest first, to their least busy holder."""
    holders: dict[Stack, list[tuple[int, Block]]] = defaultdict(list)
    for holder, blocks in enumerate(held):
        for block in blocks:
            holders[block.stack].append((holder, block))

    rounds: list[_Round] = []
    work, last_round, room = [0] * len(held), [-1] * len(held), [0] * len(held)
    for stack in sorted(holders, key=_cost, reverse=True):
        owner, size = min((holder for holder, _ in holders[stack]), key=work.__getitem__), math.prod(stack.shape)
        if size > room[owner]:
            last_round[owner], room[owner] = last_round[owner] + 1, ROUND_ELEMENTS
        work[owner], room[owner] = work[owner] + _cost(stack), room[owner] - size
        if last_round[owner] == len(rounds):
            by_rank: list[list[list[Block]]] = [[[] for _ in held] for _ in range(4)]
            rounds.append(_Round([], *by_rank))
        _add_transfers(rounds[last_round[owner]], holders[stack], owner, rank)
    return rounds


def _cost(stack: Stack) -> int:
    return math.prod(stack.shape) * min(stack.shape[1:])


def _add_transfers(plan: _Round, holders: Sequence[tuple[int, Block]], owner: int, rank: int) -> None:
    """Adds a stack's transfers to a round. A block that several ranks hold is sent once, and returned to them all."""
    present = {block for holder, block in holders if holder == owner}
    if rank == owner:
        plan.owned.append(holders[0][1].stack)
    for holder, block in holders:
        if rank == holder:
            plan.sent[owner] += [] if block in present else [block]
            plan.applied[owner].append(block)
        if rank == owner:
            plan.received[holder] += [] if block in present else [block]
            plan.returned[holder].append(block)
        present.add(block)


def _as_if_held(mine: Sequence[Block], ranks: int, *, replicated: bool) -> list[list[Block]]:
    """Returns made-up blocks for every rank, since `task=measure` has no other ranks to ask.

    As many ranks as it takes to cover a stack hold blocks of the same sizes as this rank's.
    """
    own: dict[Stack, int] = defaultdict(int)
    for block in mine:
        own[block.stack] += math.prod(block.shape)

    def moved(block: Block, rank: int) -> Block:
        row = (block.corner[0] + rank * block.shape[1]) % (block.stack.shape[1] - block.shape[1] + 1)
        return block._replace(corner=(row, block.corner[1]))

    return [
        [moved(block, rank) for block in mine if replicated or rank * own[block.stack] < math.prod(block.stack.shape)]
        for rank in range(ranks)
    ]
