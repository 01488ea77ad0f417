"""Shuffling and mixing as pure functions of a sample's number: no state to save, no table in memory."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

ROUNDS = 6
"""Any change to the permutation gives other samples to the runs that resume."""


def shuffled(index: int, count: int, key: object) -> int:
    """Item `index` of a permutation of `range(count)`, which `key`'s text decides.

    A Feistel network permutes the numbers below the next power of 4. Applying it again until the result
    is below `count` ("cycle walking") leaves a permutation of those.
    """
    half_bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_number in range(ROUNDS):
            digest = hashlib.blake2b(f"{key}/{round_number}/{right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest)) & mask
        index = left << half_bits | right
        if index < count:
            return index


def shares_of_the_rest(weights: Sequence[float]) -> list[Fraction]:
    """Each weight as a share of itself and those after it: the form that `mixed` takes."""
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact[number:]) for number, weight in enumerate(exact)]


def mixed(index: int, shares: Sequence[Fraction]) -> tuple[int, int]:
    """The source that sample `index` comes from, and how many that source has given before.

    Each source takes its share, evenly spaced, of the places that those before it have left.
    """
    for source, share in enumerate(shares[:-1]):
        taken = math.floor(index * share)
        if math.floor((index + 1) * share) > taken:
            return source, taken
        index -= taken
    return len(shares) - 1, index
