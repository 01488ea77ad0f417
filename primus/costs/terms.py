"""The terms that the backends' cost models share: memory, collectives and work. Imports no torch."""

from dataclasses import dataclass, replace
from typing import Literal

from primus.config.schema import RunConfig
from primus.costs.fp8_output import fp8_loss_peak
from primus.kernels.catalog import FROZEN_CHUNK_ROWS, chosen_kernel, chunk_rows
from primus.kernels.collectives import shards_in_one_node

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "uint8": 1}
EAGER_CAST_BYTES = 55
"""The traffic for each element of a layer's input, output and weight, when torchao casts to FP8 uncompiled.

Its operators move 68 bytes. They are simple kernels that are taken to come nearer the peak bandwidth than a block's
do, so they count as 55.
"""
EAGER_CAST_SCRATCH_BYTES = 10
"""The float32 copies that an uncompiled cast holds at once, in bytes for each element of its largest operand."""
LOGIT_BYTES = {"plain": 40, "compiled": 10, "fused": 6}
"""The bytes that each loss reads and writes for a logit. Uncompiled, the loss makes about ten passes in float32."""
_FP8_LOGIT_BYTES = 7
"""The further bytes for each logit under `precision.output`, of its casts and of summing the weight's gradient."""


def item_bytes(config: RunConfig) -> int:
    """Returns the size of one value in the type that the run computes in."""
    return ITEM_BYTES[config.precision.dtype]


def casts_eagerly(config: RunConfig) -> bool:
    """Returns whether torchao casts to FP8 uncompiled, one operator at a time."""
    return bool(config.precision.scaling and not config.train.compile)


def loss_peaks(config: RunConfig, tokens: int) -> list[tuple[float, float, bool]]:
    """Returns each peak of the loss as its allocated bytes, its slack, and whether it is in the backward pass."""
    dim, item, vocab = config.model.dim, item_bytes(config), -(-config.model.vocab_size // config.parallelism.tp)
    if config.train.loss == "plain":
        # The log-softmax and two gradients in float32, and a fourth tensor under loss parallelism.
        alive, logits = (4 if config.parallelism.tp > 1 else 3) * 4 * tokens * vocab, tokens * vocab * item
        # A pipeline holds on to the logits. Otherwise they are freed, but in BF16 their block is too small to reuse.
        return [(alive + logits, 0, True) if config.parallelism.pp > 1 else (alive, logits * (item < 4), True)]
    if config.train.loss == "compiled":  # the logits and their gradient
        return [(2 * item * tokens * vocab, 0, True)]
    rows, weight = chunk_rows(vocab, dim * (4 // item if config.train.compile else 1)), vocab * dim
    if config.lora.rank:  # the weight takes no gradient
        rows, weight = FROZEN_CHUNK_ROWS, 0
    if config.precision.output:
        return [(fp8_loss_peak(config, tokens, rows, vocab, item), 0, False)]
    chunk = min(tokens, rows) * vocab
    upcast = 0 if config.train.compile else 4 * chunk  # `logsumexp` takes as much again for itself
    if tokens <= rows:  # the backward pass makes the gradients, from the logits' own
        backward = (chunk + weight + 2 * tokens * dim) * item
        return [(chunk * item + upcast * (item < 4), upcast, False), (backward, 0, True)]
    passing = max(upcast, weight * item * config.on_cpu) if item < 4 else 0  # a GPU's GEMM adds in place
    return [((chunk + tokens * dim) * item + 4 * weight + passing, upcast, False)]


@dataclass(frozen=True)
class Tensors:
    """A rank's memory at its peak, in bytes. Where ranks differ, it is that of the rank with the highest peak."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    gathered: float = 0
    """Unsharded or cast copies of weights and gradients, and the buffers of collectives."""
    activations: float = 0
    logits: float = 0
    slack: float = 0
    """Memory that is reserved but in no tensor: kernels' workspaces, and the allocator's fragmentation."""
    pooled: float = 0
    """Memory that is reserved for tensors that exist at another moment.

    A GPU's allocator has a pool for each stream. FSDP makes gradients on a stream of their own, so activations can
    never use their room.
    """

    @property
    def alive(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.gathered + self.activations + self.logits

    @property
    def reserved(self) -> float:
        return self.alive + self.pooled + self.slack

    def within(self, pools: "Tensors") -> "Tensors":
        """Returns these tensors with the reservation of `pools`, which is the peak if all gradients always existed."""
        return replace(
            self, slack=pools.slack + min(0, pools.alive - self.alive), pooled=max(0, pools.alive - self.alive)
        )


@dataclass(frozen=True)
class Collective:
    """One kind of collective in a step, as a rank sees it."""

    op: Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "send_recv"]
    carries: str
    group: str
    """The degree of `parallelism` whose ranks take part."""
    ranks: int
    stride: int
    """The distance between the group's ranks: rank 0's group is `range(0, ranks * stride, stride)`."""
    dtype: str
    """A key of `ITEM_BYTES`. FP8 travels as `uint8`."""
    elements: int
    """The elements of the whole buffer, as rccl-tests count: an all_gather's output, or a reduce_scatter's input."""
    calls: int
    """The number of calls in one optimizer step."""
    overlapped: bool = False
    """Whether it overlaps with computation."""

    @property
    def bytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]


def exchanges_gradients(config: RunConfig) -> bool:
    """Returns whether FSDP's ranks are expected to exchange BF16 gradients, and each to sum its shard in float32."""
    is_wider = ITEM_BYTES[config.precision.reduce_dtype] > item_bytes(config)
    is_deferred = config.train.defer_reduction == "all" and config.train.grad_accum > 1
    could = is_wider and shards_in_one_node(config) and not is_deferred
    return could and chosen_kernel(config, "reduce_scatter") == "direct"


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
    reduced_as: str = "float32",
    exchanges: bool = False,
) -> list[Collective]:
    """Returns the collectives of `units` FSDP units, which each have that many elements of `weights` and `gradients`.

    `shards` and `replicas` are each a group's number of ranks and its stride. `reshards` says whether a unit is freed
    between its forward and backward pass, and `stays_gathered` whether it is kept from one pass of a step to the next.
    With `exchanges`, the ranks send each other their BF16 gradients in place of a reduce-scatter.
    """
    gathers = units * (2 * passes if reshards else 1 if stays_gathered else passes)
    scatters, sums = units * (1 if deferred == "all" else passes), units * (passes if deferred == "none" else 1)
    reduced, shard = f"{unit} gradients", gradients // shards[0]
    reduction = Collective("reduce_scatter", reduced, "dp_shard", *shards, reduced_as, gradients, scatters, True)
    return [
        Collective("all_gather", f"{unit} weights", "dp_shard", *shards, dtype, weights, gathers, overlapped=True),
        replace(reduction, op="all_to_all", dtype="bfloat16") if exchanges else reduction,
        Collective("all_reduce", reduced, "dp_replicate", *replicas, reduced_as, shard, sums, overlapped=True),
    ]


@dataclass(frozen=True)
class Work:
    """What the busiest rank really does in one optimizer step, recomputation included."""

    matmul_flops: float = 0
    fp8_flops: float = 0
    attention_flops: float = 0
    streamed_bytes: float = 0
    """The bytes that everything but the GEMMs reads and writes: norms, casts, the loss and the optimizer."""
    busy_share: float = 1.0
    """The fraction of the step that is not pipeline bubble."""
    fp4_flops: float = 0
    expert_flops: float = 0
    """The FLOPs of the routed experts' grouped GEMMs, in any precision. The other counts leave them out."""

    @property
    def flops(self) -> float:
        return self.matmul_flops + self.fp8_flops + self.fp4_flops + self.expert_flops + self.attention_flops

    def plus(self, other: "Work", times: float = 1) -> "Work":
        """Returns this work with `other` added that many times. `busy_share` stays as it is."""
        mine, theirs = vars(self), vars(other)
        return Work(**{name: mine[name] + times * theirs[name] * (name != "busy_share") for name in mine})


def gemm_passes(config: RunConfig) -> int:
    """Returns the GEMMs of a linear layer's forward and backward pass. A frozen weight needs no gradient."""
    return 2 if config.lora.rank else 3


def linear_work(config: RunConfig, flops: float) -> Work:
    """Returns FLOPs of the blocks' linear layers, in the precision that those compute in."""
    if not config.precision.scaling:
        return Work(matmul_flops=flops)
    return Work(fp4_flops=flops) if config.precision.bits == 4 else Work(fp8_flops=flops)


def output_work(config: RunConfig, logits: float, logit_bytes: float) -> Work:
    """Returns the work of the output layer and the loss, for that many logits."""
    flops = 2 * gemm_passes(config) * logits * config.model.dim
    if config.precision.output:
        return Work(fp8_flops=flops, streamed_bytes=logits * (logit_bytes + _FP8_LOGIT_BYTES))
    return Work(matmul_flops=flops, streamed_bytes=logits * logit_bytes)
