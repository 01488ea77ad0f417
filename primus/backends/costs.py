"""The terms that the backends' cost models share: memory, collectives and work. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from primus.config.schema import RunConfig

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "uint8": 1}
EAGER_CAST_BYTES = 52
"""Traffic for each element of a layer's input, output and weight when torchao casts to FP8 uncompiled. Its
operators move 68 bytes, in simple kernels that are taken to reach 1.3 times the bandwidth of a block's."""
EAGER_CAST_SCRATCH_BYTES = 10
"""The float32 copies that such a cast holds at once, for each element of its largest operand."""
ADAM_BYTES = 40
"""Read and written for each parameter, in clipping its gradient and updating it."""


def item_bytes(config: RunConfig) -> int:
    return ITEM_BYTES[config.precision.dtype]


def casts_eagerly(config: RunConfig) -> bool:
    """Whether torchao casts to FP8 uncompiled, an operator at a time."""
    return bool(config.precision.scaling and not config.train.compile)


@dataclass(frozen=True)
class Tensors:
    """Bytes at the peak, on the rank with the highest peak."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    gathered: float = 0
    """Unsharded or cast copies of weights and gradients, and the buffers of collectives."""
    activations: float = 0
    logits: float = 0
    slack: float = 0
    """Reserved but in no tensor: kernels' workspaces, and the allocator's fragmentation."""

    @property
    def alive(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.gathered + self.activations + self.logits


@dataclass(frozen=True)
class Collective:
    """One kind of collective in a step, as a rank sees it."""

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
    """Whether it overlaps with computation."""

    @property
    def bytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]


def fsdp_traffic(
    unit: str,
    dtype: str,
    weights: int,
    gradients: int,
    *,
    passes: int,
    reshards: bool,
    shards: tuple[int, int],
    replicas: tuple[int, int] = (1, 1),
    units: int = 1,
    stays_gathered: bool = False,
    deferred: str = "none",
) -> list[Collective]:
    """For FSDP units with that many elements. `shards` and `replicas` are each a group's ranks and stride.

    `reshards` is of the time within a pass, and `stays_gathered` of that between a step's passes.
    """
    gathers = units * (2 * passes if reshards else 1 if stays_gathered else passes)
    scatters, sums = units * (1 if deferred == "all" else passes), units * (passes if deferred == "none" else 1)
    reduced, shard = f"{unit} gradients", gradients // shards[0]
    return [
        Collective("all_gather", f"{unit} weights", "dp_shard", *shards, dtype, weights, gathers, overlapped=True),
        Collective("reduce_scatter", reduced, "dp_shard", *shards, "float32", gradients, scatters, overlapped=True),
        Collective("all_reduce", reduced, "dp_replicate", *replicas, "float32", shard, sums, overlapped=True),
    ]


@dataclass(frozen=True)
class Work:
    """What the busiest rank really does in one optimizer step, recomputation included."""

    matmul_flops: float = 0
    fp8_flops: float = 0
    attention_flops: float = 0
    streamed_bytes: float = 0
    """Read and written by everything that is not a GEMM: norms, casts, the loss, the optimizer."""
    busy_share: float = 1.0
    """The share of the step that is not pipeline bubble."""
