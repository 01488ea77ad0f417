"""A message's tensors, filled so that every value of the result is known exactly."""

from collections.abc import Sequence

import torch

from primus.plan.messages import Message

_PERIOD = 1021
"""A prime, so that a shard that lands in another's place does not look right there."""
_ADDENDS, _LARGEST_ADDEND = 32, 7
"""Their product is under 256, so a sum is exact in bfloat16 and uint8, in whatever order it is taken."""
_CHUNK_PERIODS = 2**14


class Buffers:
    def __init__(self, message: Message, members: Sequence[int], rank: int, device: torch.device) -> None:
        self._message, self._members, self._place = message, members, members.index(rank)
        dtype = getattr(torch, message.dtype)
        self.input = torch.empty(message.input_elements, dtype=dtype, device=device)
        self.output = self.input if message.in_place else self.input.new_empty(message.output_elements)

    def reset(self) -> None:
        """No right value is 0, so what a call leaves unwritten counts as wrong."""
        self.output.zero_()
        whole, rest = _by_period(self.input)
        pattern = self._pattern(self._place).to(self.input)
        whole.copy_(pattern)
        rest.copy_(pattern[: len(rest)])

    def count_wrong(self) -> int:
        """After one call that followed `reset`."""
        place, ranks = self._place, len(self._members)
        shard = self._message.elements // ranks
        match self._message.op:
            case "all_reduce":
                expected = [self._sum()]
            case "reduce_scatter":
                expected = [self._sum().roll(-place * shard)]
            case "all_gather":
                expected = [self._pattern(source) for source in range(ranks)]
            case "all_to_all":
                expected = [self._pattern(source).roll(-place * shard) for source in range(ranks)]
            case "broadcast":
                expected = [self._pattern(0)]
            case _:
                expected = [self._pattern((place - 1) % ranks)]
        parts = zip(self.output.view(len(expected), -1), expected, strict=True)
        return int(sum(_mismatches(part, pattern.to(part)) for part, pattern in parts))

    def _pattern(self, place: int) -> torch.Tensor:
        """One period of what the rank at this place in the group sends."""
        generator = torch.Generator().manual_seed(self._members[place])
        if "reduce" not in self._message.op:
            return torch.randint(1, 256, (_PERIOD,), generator=generator)
        # In a large group the ranks take turns, so that each position has only a few addends.
        turns = -(-len(self._members) // _ADDENDS)
        has_turn = torch.arange(_PERIOD) % turns == place % turns
        return torch.randint(1, _LARGEST_ADDEND + 1, (_PERIOD,), generator=generator) * has_turn

    def _sum(self) -> torch.Tensor:
        return sum(map(self._pattern, range(1, len(self._members))), self._pattern(0))


def _by_period(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    whole = len(tensor) // _PERIOD
    return tensor[: whole * _PERIOD].view(whole, _PERIOD), tensor[whole * _PERIOD :]


def _mismatches(tensor: torch.Tensor, pattern: torch.Tensor) -> torch.Tensor:
    """In chunks, so that checking needs no second buffer."""
    whole, rest = _by_period(tensor)
    counts = ((chunk != pattern).count_nonzero() for chunk in whole.split(_CHUNK_PERIODS))
    return sum(counts, (rest != pattern[: len(rest)]).count_nonzero())
