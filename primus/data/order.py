"""The order of samples, as arithmetic on their numbers: a shuffle that stores nothing, and a mix by weight."""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

ROUNDS = 6
"""The rounds of the Feistel network. Any change to the permutation would give other samples to runs that resume."""


def shuffled(index: int, count: int, key: object, *, inverse: bool = False) -> int:
    """Returns item `index` of a permutation of `range(count)`, or with `inverse` the place at which `index` stands.

    `str(key)` decides the permutation. A Feistel network permutes the numbers below the next power of 4. Applying it
    again until the result is below `count` ("cycle walking") gives a permutation of `range(count)`.
    """
    half_bits, name = ((count - 1).bit_length() + 1) // 2, str(key)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        if inverse:
            for round_number in reversed(range(ROUNDS)):
                left, right = (right - _scrambled(name, round_number, left)) & mask, left
        else:
            for round_number in range(ROUNDS):
                left, right = right, (left + _scrambled(name, round_number, right)) & mask
        index = left << half_bits | right
        if index < count:
            return index


def _scrambled(key: str, round_number: int, half: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{key}/{round_number}/{half}".encode(), digest_size=8).digest())


def shares_of_the_rest(weights: Sequence[float]) -> list[Fraction]:
    """Returns each weight divided by the sum of itself and the later weights, which is the form that `mixed` takes."""
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact[number:]) for number, weight in enumerate(exact)]


def mixed(index: int, shares: Sequence[Fraction]) -> tuple[int, int]:
    """Returns the source that sample `index` of a mix comes from, and how many samples that source has given before.

    Each source takes its share, evenly spaced, of the places that the sources before it have left free.
    """
    for source, share in enumerate(shares[:-1]):
        taken = math.floor(index * share)
        if math.floor((index + 1) * share) > taken:
            return source, taken
        index -= taken
    return len(shares) - 1, index


def counts_before(index: int, shares: Sequence[Fraction]) -> list[int]:
    """Returns how many of the first `index` samples of a mix come from each source."""
    counts = []
    for share in shares:
        counts.append(math.floor(index * share))
        index -= counts[-1]
    return counts
