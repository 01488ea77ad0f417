"""The hardware, how a model is laid out on it, and the kernels that compute it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import StrictBool

from primus.config.schema.effects import (
    CALIBRATION,
    FINDINGS,
    HELD,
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
    "blockwise",
    "flash",
    "aiter",
    "turbo",
]


@dataclass(frozen=True)
class Hardware:
    name: Annotated[Text, LOSS | KERNELS | CALIBRATION] = "cpu"
    device: Annotated[Literal["cpu", "gpu"], WORK | CALIBRATION] = "gpu"
    """The kind of device that the ranks compute on. With `cpu`, a process stands in for each GPU."""
    vendor: Annotated[Literal["amd", "nvidia"] | None, LABEL] = None
    """The GPU's vendor."""
    product: Annotated[Text | None, LABEL] = None
    """A regular expression that matches the GPU's name as the driver reports it. Detection uses it."""
    arch: Annotated[Text | None, KERNELS | CALIBRATION] = None
    """The GPU's architecture as `rocminfo` gives it (`gfx942`), or its CUDA compute capability (`sm90`)."""
    gpus: Annotated[Degree, LABEL] = 8
    """The number of GPUs in a usual node. It is the default of `gpus_per_node` for a run on other machines."""
    memory_gib: Annotated[Positive | None, LABEL] = None
    """The usable memory of one GPU, in GiB."""
    compute_units: Annotated[Count | None, CALIBRATION] = None
    """The number of compute units in a whole AMD GPU. Detection uses it to recognise a partitioned GPU, and to tell
    apart cards with the same memory."""
    bf16_tflops: Annotated[Positive | None, CALIBRATION] = None
    """One GPU's peak dense BF16 TFLOP/s. MFU is a fraction of this figure."""
    fp8_tflops: Annotated[Positive | None, CALIBRATION] = None
    """One GPU's peak dense FP8 TFLOP/s."""
    memory_tb_s: Annotated[Positive | None, CALIBRATION] = None
    """One GPU's memory bandwidth, in TB/s."""
    link_gb_s: Annotated[Positive | None, LABEL] = None
    """One GPU's one-way bandwidth to the other GPUs in its node, in GB/s."""
    link_mesh: Annotated[StrictBool, LABEL] = False
    """Whether each pair of GPUs in a node has its own link, so that a group of fewer GPUs has less bandwidth."""
    network_gb_s: Annotated[Positive, LABEL] = 50.0
    """One GPU's one-way bandwidth to other nodes, in GB/s. The default assumes a 400 Gb/s adapter for each GPU."""
    busbw_reference: Annotated[tuple[tuple[Positive, Positive], ...], FINDINGS] = ()
    """The speed of an all_reduce over all the GPUs of a healthy node, as pairs of a size in MiB and its busbw in
    GB/s."""
    precisions: Annotated[tuple[Text, ...], LABEL] = ("fp32", "bf16")
    """The options of `precision` that the GPU supports."""
    env: Annotated[dict[str, str], SPEED | PLANNED] = field(default_factory=dict)
    """Environment variables that this GPU's ranks get, unless the shell or `env` sets them."""


@dataclass(frozen=True)
class Precision:
    name: Annotated[Text, LOSS | KERNELS | CALIBRATION] = "fp32"
    dtype: Annotated[Literal["float32", "bfloat16"] | None, LOSS | KERNELS | CALIBRATION] = None
    """The data type that layers compute in. By default it is `bfloat16` on a GPU and `float32` on a CPU."""
    scaling: Annotated[Literal["tensorwise", "rowwise", "mx"] | None, LOSS | KERNELS | CALIBRATION] = None
    """How linear layers are scaled to FP8: with one scale for each tensor (`tensorwise`), each row (`rowwise`) or
    each block of 32 values (`mx`). With null, nothing runs in FP8."""
    bits: Annotated[Literal[8, 4], LOSS | KERNELS | CALIBRATION] = 8
    """The width of the values that scaled linear layers multiply. 4 is MXFP4, and needs `precision.scaling=mx`."""
    delayed: Annotated[StrictBool, LOSS | KERNELS | CALIBRATION] = False
    """Whether activations and gradients take their FP8 scales from earlier steps, so that a cast is one pass. It needs
    `precision.scaling=tensorwise`."""
    output: Annotated[StrictBool, LOSS | KERNELS | CALIBRATION] = False
    """Whether the output layer computes in FP8 too, inside the fused loss."""
    all_gather: Annotated[StrictBool, LOSS | KERNELS | CALIBRATION] = False
    """Whether FSDP gathers weights in FP8. It needs `precision.scaling=tensorwise`, and
    `backend=transformers` never does."""
    experts: Annotated[StrictBool, LOSS | KERNELS | CALIBRATION | HELD] = True
    """Whether the routed experts of an FP8 run use FP8 too, where a kernel exists for it. A LoRA holds them in FP8."""
    reduce_dtype: Annotated[Literal["float32", "bfloat16"], LOSS | WORK] = "float32"
    """The data type that ranks sum their gradients in. `bfloat16` halves that traffic, and rounds each sum."""


@dataclass(frozen=True)
class Parallelism:
    name: Annotated[Text, LABEL] = "fsdp"
    dp_shard: Annotated[Degree | Literal[-1], KERNELS] = -1
    """The FSDP degree: the number of ranks that weights, gradients and optimizer state are sharded over. -1 takes
    all the ranks that the other degrees leave."""
    dp_replicate: Annotated[Degree | Literal[-1], KERNELS] = 1
    """The number of data-parallel replicas, as in DDP or HSDP. -1 takes all the ranks that the other degrees leave,
    or one replica for each node if `parallelism.dp_shard` is -1 too."""
    tp: Annotated[Degree, KERNELS] = 1
    """The tensor parallel degree: the number of ranks that each layer's matrices are split over."""
    pp: Annotated[Degree, KERNELS] = 1
    """The pipeline parallel degree: the number of stages that the layers are divided into."""
    cp: Annotated[Degree, KERNELS] = 1
    """The context parallel degree: the number of ranks that each sample's tokens are split over."""
    ep: Annotated[Degree | Literal[-1], KERNELS] = 1
    """The expert parallel degree: the number of ranks that a layer's experts are spread over. They are taken from
    the FSDP ranks, and -1 takes as many as fit in a node."""

    @property
    def dp(self) -> int:
        """Returns the data parallel degree, which is the number of different batches that the ranks work on."""
        return self.dp_shard * self.dp_replicate


@dataclass(frozen=True)
class BackendSettings:
    name: Annotated[Text, SHAPE] = "torchtitan"
    overrides: Annotated[dict[str, Any], LOSS | KERNELS] = field(default_factory=dict)
    """The backend's own options, each given as `+backend.overrides.PATH=VALUE`."""


@dataclass(frozen=True)
class Kernels:
    attention: Annotated[Attention, KERNELS] = "auto"
    """The attention kernel. `auto` takes the fastest whose results agree with PyTorch's. `sdpa` lets PyTorch choose,
    and `sdpa_flash`, `sdpa_efficient`, `sdpa_cudnn` and `sdpa_math` each force one of its kernels. `varlen` is
    PyTorch's flash attention over packed documents, `flex` is FlexAttention, `flash` is FlashAttention, `aiter` is
    AITER, and `turbo` is Primus-Turbo. `blockwise` is plain PyTorch, which takes any window, sinks and cap."""
    grouped_mm: Annotated[Literal["auto", "loop", "torch", "turbo", "turbo_fp8"], KERNELS] = "auto"
    """The kernel for the experts' GEMMs. `loop` runs one expert at a time, `torch` is PyTorch's grouped GEMM, and
    `turbo` and `turbo_fp8` are Primus-Turbo's in BF16 and FP8. `auto` lets Primus choose."""
    recurrent: Annotated[Literal["auto", "plain", "fla", "mamba"], KERNELS] = "auto"
    """The kernel for a hybrid model's recurrent layers. `fla` is flash-linear-attention's gated delta rule, `mamba` is
    mamba-ssm's scan for Mamba 2, and `plain` computes either in PyTorch. `auto` takes the faster, if they agree."""
    fp8_linear: Annotated[Literal["auto", "torchao", "turbo"], KERNELS] = "auto"
    """The FP8 linear layers that TorchTitan uses for `precision=fp8` and `fp8_rowwise`: torchao's or Primus-Turbo's,
    which have the same formats and scaling. `auto` takes the faster of those that can run."""
    fused: Annotated[Literal["auto", "inductor", "triton"], KERNELS] = "auto"
    """The kernels for what lies between a block's FP8 GEMMs: the norms, SwiGLU, the rotary embedding and the casts.
    `inductor` leaves them to the compiler, and `triton` uses Primus's own. `auto` takes the faster."""
    dispatch: Annotated[Literal["auto", "all_to_all", "deepep"], KERNELS] = "auto"
    """How tokens reach their experts under expert parallelism: by RCCL's `all_to_all`, or by Primus-Turbo's `deepep`.
    `auto` takes the faster of those that can run."""
    context: Annotated[Literal["auto", "ulysses", "ring"], KERNELS | HELD] = "auto"
    """How attention spans the ranks of `parallelism.cp`: `ulysses` exchanges tokens for heads, and `ring` is
    TorchTitan's ring attention. `auto` takes Ulysses, or a ring where one can run and the heads do not divide."""
    all_gather: Annotated[Literal["auto", "fsdp", "direct", "copy_engines"], KERNELS] = "auto"
    """How FSDP gathers weights. `fsdp` copies them through one buffer, `direct` gathers each large weight where its
    layer reads it, and `copy_engines` leaves the compute units free. `auto` takes the fastest of those that can run."""
    reduce_scatter: Annotated[Literal["auto", "fsdp", "direct"], KERNELS] = "auto"
    """How FSDP sums gradients. `fsdp` copies them through one buffer, and `direct` sends each large gradient from where
    it was computed, at the same precision. `auto` takes the faster."""
    tunable_op: Annotated[StrictBool, KERNELS] = False
    """Whether PyTorch's TunableOp times hipBLASLt's kernels for each GEMM and takes the fastest. Its results are
    cached."""
    bind_numa: Annotated[StrictBool, WORK] = False
    """Whether each rank is bound to the CPUs nearest its GPU."""


@dataclass(frozen=True)
class Profile:
    steps: Annotated[Count | tuple[Count, ...], OUTPUT] = ()
    """The step, or list of steps, for which a profiler trace and a memory snapshot are written."""

    @property
    def listed_steps(self) -> tuple[int, ...]:
        return (self.steps,) if isinstance(self.steps, int) else self.steps
