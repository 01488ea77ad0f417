"""How Ulysses divides a layer's heads among its ranks. This module imports no torch."""

import math
from typing import NamedTuple


class HeadShares(NamedTuple):
    """A layout of heads that divides evenly. A group is a key-value head, with the query heads that read it."""

    ranks: int
    groups: int
    """The number of groups, with any that are padding."""
    group_size: int
    """The query heads of a group, with any that are padding."""
    copies: int
    """The number of times that each key-value head is repeated."""

    @property
    def heads(self) -> int:
        """Returns the number of query heads that one rank gets."""
        return self.groups * self.group_size // self.ranks

    @property
    def kv_heads(self) -> int:
        """Returns the number of key-value heads that one rank gets."""
        return self.groups * self.copies // self.ranks


def head_shares(heads: int, kv_heads: int, ranks: int) -> HeadShares:
    """Returns the layout that gives a rank the fewest heads. It has no padding if `ranks` divides `heads`."""
    layouts = []
    for groups in range(kv_heads, kv_heads + -kv_heads % ranks + 1):
        copies = ranks // math.gcd(groups, ranks)
        layouts.append(HeadShares(ranks, groups, -(-heads // kv_heads // copies) * copies, copies))
    return min(layouts, key=lambda each: (each.heads, each.kv_heads))
