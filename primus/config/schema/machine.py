"""The hardware, how a model is laid out on it, and the kernels that compute it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import StrictBool

from primus.config.schema.effects import (
    CALIBRATION,
    FINDINGS,
    KERNELS,
    LABEL,
    LOSS,
    OUTPUT,
    PLANNED,
    SHAPE,
    SPEED,
    WORK,
)
from primus.config.schema.ranges import Count, Degree, Positive, Text

Attention = Literal[
    "auto",
    "sdpa",
    "sdpa_flash",
    "sdpa_efficient",
    "sdpa_cudnn",
    "sdpa_math",
    "varlen",
    "flex",
    "flash",
    "aiter",
    "turbo",
]


@dataclass(frozen=True)
class Hardware:
    name: Annotated[Text, LOSS | KERNELS | CALIBRATION] = "cpu"
    device: Annotated[Literal["cpu", "gpu"], WORK | CALIBRATION] = "gpu"
    """`cpu` makes each "GPU" a process."""
    vendor: Annotated[Literal["amd", "nvidia"] | None, LABEL] = None
    """Whose GPU it is."""
    product: Annotated[Text | None, LABEL] = None
    """A regular expression that finds it in the name that the driver reports."""
    arch: Annotated[Text | None, KERNELS | CALIBRATION] = None
    """As `rocminfo` gives it (`gfx942`), or the compute capability (`sm90`)."""
    gpus: Annotated[Degree, LABEL] = 8
    """GPUs in a usual node: the default of `gpus_per_node` for a machine other than this one."""
    memory_gib: Annotated[Positive | None, LABEL] = None
    """Usable memory of one GPU."""
    compute_units: Annotated[Count | None, CALIBRATION] = None
    """Of a whole AMD GPU. They tell it from a partition of it, and from another card with as much memory."""
    bf16_tflops: Annotated[Positive | None, CALIBRATION] = None
    """Peak dense BF16 TFLOP/s, the base of MFU."""
    fp8_tflops: Annotated[Positive | None, CALIBRATION] = None
    """Peak dense FP8 TFLOP/s."""
    memory_tb_s: Annotated[Positive | None, CALIBRATION] = None
    """Memory bandwidth."""
    link_gb_s: Annotated[Positive | None, LABEL] = None
    """One GPU's one-way bandwidth to the others in its node."""
    link_mesh: Annotated[StrictBool, LABEL] = False
    """Whether each pair of GPUs has a link of its own, so that a part of a node has a part of the bandwidth."""
    network_gb_s: Annotated[Positive, LABEL] = 50.0
    """One GPU's one-way bandwidth to other nodes; by default a 400 Gb/s adapter for each."""
    busbw_reference: Annotated[tuple[tuple[Positive, Positive], ...], FINDINGS] = ()
    """A healthy node's all_reduce over all its GPUs, as pairs of a size in MiB and its busbw in GB/s."""
    precisions: Annotated[tuple[Text, ...], LABEL] = ("fp32", "bf16")
    """The options of `precision` that it can run."""
    env: Annotated[dict[str, str], SPEED | PLANNED] = field(default_factory=dict)
    """Variables for the ranks, unless the shell or `env` sets them."""


@dataclass(frozen=True)
class Precision:
    name: Annotated[Text, LOSS | KERNELS | CALIBRATION] = "fp32"
    dtype: Annotated[Literal["float32", "bfloat16"] | None, LOSS | KERNELS | CALIBRATION] = None
    """The type that layers compute in; by default `bfloat16` on a GPU and `float32` on a CPU."""
    scaling: Annotated[Literal["tensorwise", "rowwise", "mx"] | None, LOSS | KERNELS | CALIBRATION] = None
    """How linear layers are scaled to FP8; null for no FP8."""
    all_gather: Annotated[StrictBool, LOSS | KERNELS | CALIBRATION] = False
    """Whether FSDP gathers weights in FP8 (tensorwise only)."""
    experts: Annotated[StrictBool, LOSS | KERNELS | CALIBRATION] = True
    """Whether routed experts use FP8 too, where a kernel exists."""
    autocast: Annotated[StrictBool, LOSS | KERNELS | CALIBRATION] = True
    """Whether TorchTitan's BF16 without FSDP keeps weights and the residual stream in float32, and casts at each
    layer. If false it computes as a sharded run does, which is faster and gives slightly other numbers."""


@dataclass(frozen=True)
class Parallelism:
    name: Annotated[Text, LABEL] = "fsdp"
    dp_shard: Annotated[Degree | Literal[-1], KERNELS] = -1
    """FSDP degree; -1 takes the ranks that are left."""
    dp_replicate: Annotated[Degree | Literal[-1], KERNELS] = 1
    """Replicas; -1 takes the ranks that are left, or one per node beside `dp_shard=-1`."""
    tp: Annotated[Degree, KERNELS] = 1
    """Tensor parallel degree."""
    pp: Annotated[Degree, KERNELS] = 1
    """Pipeline stages."""
    cp: Annotated[Degree, KERNELS] = 1
    """Context parallel degree: on GPUs only for a language model, and Ulysses for video."""
    ep: Annotated[Degree | Literal[-1], KERNELS] = 1
    """Expert parallel degree, taken out of the sharding ranks; -1 is the most that fits in a node."""

    @property
    def dp(self) -> int:
        """How many different batches the ranks work on."""
        return self.dp_shard * self.dp_replicate


@dataclass(frozen=True)
class BackendSettings:
    name: Annotated[Text, SHAPE] = "torchtitan"
    overrides: Annotated[dict[str, Any], LOSS | KERNELS] = field(default_factory=dict)
    """The backend's native options, by dotted path."""


@dataclass(frozen=True)
class Kernels:
    attention: Annotated[Attention, KERNELS] = "auto"
    """`sdpa` lets PyTorch choose, and `sdpa_flash`, `sdpa_efficient`, `sdpa_cudnn` and `sdpa_math` hold it to one
    kernel. `flex` is FlexAttention, `flash` FlashAttention, `aiter` AITER and `turbo` Primus-Turbo. `varlen` is
    PyTorch's flash attention over packed documents. `auto` takes the fastest that agrees with PyTorch."""
    grouped_mm: Annotated[Literal["auto", "loop", "torch", "turbo", "turbo_fp8"], KERNELS] = "auto"
    """The experts' GEMMs: one at a time, PyTorch's grouped kernel, or Primus-Turbo's in BF16 or FP8."""
    fp8_linear: Annotated[Literal["auto", "torchao", "turbo"], KERNELS] = "auto"
    """Whose linear layers TorchTitan uses for `precision=fp8` and `fp8_rowwise`: torchao's or Primus-Turbo's, in the
    same formats and granularity. `auto` takes the faster of those that can run."""
    tunable_op: Annotated[StrictBool, KERNELS] = False
    """Whether TunableOp times hipBLASLt's kernels for each GEMM. Its results are cached."""
    bind_numa: Annotated[StrictBool, WORK] = False
    """Whether each rank keeps to the CPUs nearest its GPU."""


@dataclass(frozen=True)
class Profile:
    steps: Annotated[Count | tuple[Count, ...], OUTPUT] = ()
    """A step, or a list of them, to write a trace and a memory snapshot of."""

    @property
    def listed_steps(self) -> tuple[int, ...]:
        return (self.steps,) if isinstance(self.steps, int) else self.steps
