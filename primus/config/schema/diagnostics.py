"""The settings of the collectives benchmark and of the preflight check."""

from dataclasses import dataclass

from primus.config.schema.ranges import Fraction, Text


@dataclass(frozen=True)
class Collectives:
    sizes: Text | None = None
    """Message sizes to sweep, such as `1K..1G`; by default those that the run would use."""


@dataclass(frozen=True)
class Preflight:
    slow_share: Fraction = 0.8
    """A device below this share of its peers' speed is called slow."""
