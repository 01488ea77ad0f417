"""Which kernels compute, and how to see where the time goes."""

from dataclasses import dataclass
from typing import Literal

from pydantic import StrictBool

from primus.config.schema.ranges import Count

Attention = Literal[
    "auto", "sdpa", "sdpa_flash", "sdpa_efficient", "sdpa_cudnn", "sdpa_math", "flex", "flash", "aiter", "turbo"
]


@dataclass(frozen=True)
class Kernels:
    attention: Attention = "auto"
    """`sdpa` lets PyTorch choose, and `sdpa_flash`, `sdpa_efficient`, `sdpa_cudnn` and `sdpa_math` hold it to one
    kernel. `flex` is FlexAttention, `flash` FlashAttention, `aiter` AITER and `turbo` Primus-Turbo. `auto` takes
    the fastest that agrees with PyTorch."""
    grouped_mm: Literal["auto", "loop", "torch", "turbo", "turbo_fp8"] = "auto"
    """The experts' GEMMs: one at a time, PyTorch's grouped kernel, or Primus-Turbo's in BF16 or FP8."""
    tunable_op: StrictBool = False
    """Whether TunableOp times hipBLASLt's kernels for each matrix product. Its results are cached."""
    bind_numa: StrictBool = False
    """Whether each rank keeps to the CPUs nearest its GPU."""


@dataclass(frozen=True)
class Profile:
    steps: Count | tuple[Count, ...] = ()
    """A step, or a list of them, to write a trace and a memory snapshot of."""

    @property
    def listed_steps(self) -> tuple[int, ...]:
        return (self.steps,) if isinstance(self.steps, int) else self.steps
