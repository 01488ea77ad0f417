"""The settings of the collectives benchmark and of the preflight check."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from primus.config.schema.ranges import Fraction, Size, Text


@dataclass(frozen=True)
class Collectives:
    ops: Text | tuple[Text, ...] | None = None
    """Any of `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast` and `send_recv`, or `all`;
    by default those that the run would use, or all of them with `sizes`."""
    sizes: Text | tuple[Text, ...] | None = None
    """Bytes of the whole buffer, such as `1K..1G` or `[64M,1G]`; by default those that the run would use."""
    factor: Annotated[int, Field(strict=True, ge=2, le=1024)] = 2
    """Each size of a range is this many times the one before."""
    dtype: Literal["float32", "bfloat16", "uint8"] | None = None
    """The type that goes with `sizes`; by default `precision.dtype`. FP8 travels as `uint8`."""
    iterations: Size = 20
    """Timed calls of each message."""
    warmup: Size = 5
    """Calls before those, which are not timed."""
    slow_share: Fraction = 0.8
    """A message below this share of `hw.busbw_reference` is called slow."""
    tests_dir: Text = "build"
    """Where a dry run's commands find the programs of rccl-tests or nccl-tests."""


@dataclass(frozen=True)
class Preflight:
    slow_share: Fraction = 0.8
    """A device, node or link below this share of its peers' speed is called slow, with a warning."""
    fail_share: Fraction = 0.5
    """Below this share, the check fails."""
    partners: Size = 3
    """How many other nodes each node is timed with. `nodes` or more times every pair."""
