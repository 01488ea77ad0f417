"""What a backend gives the launcher, and what it gives the training loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from primus.config.schema import RunConfig

if TYPE_CHECKING:
    pass


ITEM_BYTES = {"float32": 4, "bfloat16": 2, "uint8": 1}
EAGER_CAST_BYTES = 52
"""Traffic for each element of a layer's input, output and weight when torchao casts to FP8 uncompiled. Its
operators move 68 bytes, in simple kernels that are taken to reach 1.3 times the bandwidth of a block's."""
EAGER_CAST_SCRATCH_BYTES = 10
"""The float32 copies that such a cast holds at once, for each element of its largest operand."""
ADAM_BYTES = 40
"""Read and written for each parameter, in clipping its gradient and updating it."""


def item_bytes(config: RunConfig) -> int:
    return ITEM_BYTES[config.precision.dtype or "float32"]


def casts_eagerly(config: RunConfig) -> bool:
    """Whether torchao casts to FP8 uncompiled, an operator at a time."""
    return bool(config.precision.scaling and not config.train.compile)


@dataclass(frozen=True)
class Tensors:
    """The bytes that are alive on the fullest rank, at its fullest moment."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    gathered: float = 0
    """Whole copies of layers and of their gradients: gathered, cast, or on their way to other ranks."""
    activations: float = 0
    logits: float = 0
    slack: float = 0
    """Taken by no live tensor: a kernel's workspace, and freed blocks that the allocator cannot use again."""

    @property
    def alive(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.gathered + self.activations + self.logits


@dataclass(frozen=True)
class Collective:
    """One kind of message in a step, as a rank sees it."""

    op: Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send_recv"]
    carries: str
    group: str
    """The degree of `parallelism` whose ranks take part."""
    ranks: int
    stride: int
    """How far apart the group's ranks are: rank 0's group is `range(0, ranks * stride, stride)`."""
    dtype: str
    """A key of `ITEM_BYTES`. FP8 travels as `uint8`."""
    elements: int
    """Of the whole buffer, as rccl-tests count: an all_gather's output, a reduce_scatter's input."""
    calls: int
    """In one optimizer step."""
    overlapped: bool = False
    """Whether computation goes on meanwhile."""

    @property
    def bytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Work:
    """What the busiest rank really does in one optimizer step, recomputation included."""

    matmul_flops: float
    fp8_flops: float
    attention_flops: float
    streamed_bytes: float
    """Read and written by everything that is not a matrix product: norms, casts, the loss, the optimizer."""
    busy_share: float = 1.0
    """What a pipeline's filling and draining leave of the step."""
